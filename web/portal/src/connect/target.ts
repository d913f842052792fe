/** What a snippet connects to, and as whom. */

import type { Schema } from "@weirmq/client/api";

export interface Target {
  listener: Schema["Listener"];
  /** Without it, the client is anonymous. */
  login?: {
    username: string;
    password: string;
    clientId: string;
    /** It is pinned to that id, or its rules depend on it. */
    needsClientId: boolean;
    /** Its certificate identifies it, so the username and password are left out. */
    hasCertificate?: boolean;
  };
  /** Those that its rules allow. */
  topics: { publish?: string; subscribe?: string };
}

export function parseUrl({ url }: Schema["Listener"]) {
  const [, scheme = "", host = "", port, path = ""] =
    /^(\w+):\/\/(\[.*]|[^:/]*)(?::(\d+))?(\/.*)?$/.exec(url) ?? [];
  return {
    host: host.replace(/^\[|]$/g, ""),
    // Only the portal's own address can lack a port.
    port: port ?? (scheme === "wss" ? "443" : "80"),
    path,
    isTls: scheme === "mqtts" || scheme === "wss",
    isWebSocket: scheme.startsWith("ws"),
  };
}

export const isTls = (listener: Schema["Listener"]) => parseUrl(listener).isTls;

/** Prefers, in this order: no client certificate, no WebSocket, no CA file, and TLS. */
export function easiestFirst(listeners: Schema["Listener"][]): Schema["Listener"][] {
  const effort = (one: Schema["Listener"]) =>
    [one.mutual_tls, parseUrl(one).isWebSocket, one.own_ca, !isTls(one)].map(Number).join();
  return listeners.toSorted((a, b) => effort(a).localeCompare(effort(b)));
}
