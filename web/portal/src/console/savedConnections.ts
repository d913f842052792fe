/** Keeps the browser client's settings and subscriptions, without passwords, across a reload of this tab. */

import type { ConnectionSettings, SubscriptionRequest } from "@weirmq/client/model";
import { connectionManager, store } from "../tabState";

const STORAGE_KEY = "connections";

interface Saved {
  /** Who was signed in. Nobody else gets these connections. */
  account: string;
  connections: {
    id: string;
    settings: ConnectionSettings;
    hadPassword: boolean;
    subscriptions: SubscriptionRequest[];
    removed?: SubscriptionRequest[];
  }[];
}

/** The ids of restored connections whose password must be typed again. */
export const awaitingPassword = new Set<string>();

/** Lists the saved connections without connecting them, and saves all whenever the page is left. */
export function keepConnections(account: string): () => void {
  const saved = JSON.parse(sessionStorage.getItem(STORAGE_KEY) ?? "null") as Saved | null;
  sessionStorage.removeItem(STORAGE_KEY);
  for (const { id, settings, hadPassword, subscriptions, removed = [] } of saved?.account === account
    ? saved.connections
    : []) {
    if (hadPassword) awaitingPassword.add(id);
    connectionManager.dispatch(id, { type: "restore", settings, subscriptions, removed });
  }
  const save = () => {
    const connections = store.all().map(({ id, status: { settings, subscriptions } }) => ({
      id,
      settings: { ...settings, password: "" },
      hadPassword: settings.password !== "" || awaitingPassword.has(id),
      subscriptions: subscriptions
        .filter(({ purpose }) => purpose === "wanted")
        .map((one) => ({ ...one, outcome: undefined })),
      removed: subscriptions.filter(({ purpose }) => purpose !== "wanted"),
    }));
    sessionStorage.setItem(STORAGE_KEY, JSON.stringify({ account, connections } satisfies Saved));
  };
  addEventListener("pagehide", save);
  return () => removeEventListener("pagehide", save);
}
