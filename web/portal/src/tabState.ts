/** What this tab holds for whoever is signed in. None of it is ever stored. */

import { type Schema, body } from "@weirmq/client/api";
import { Hub } from "@weirmq/client/manager";
import { Store } from "@weirmq/client/store";
import { dialWebSocket } from "@weirmq/client/transport";
import { ENTRANCE, api, queries } from "./queries";

/** The browser client's connections. They stay open while other pages are looked at. */
export const store = new Store();
export const hub = new Hub(() => dialWebSocket, store.apply);

/** By broker: the credential that was last made here, with its password. */
export const freshCredentials = new Map<string, Schema["Credential"]>();
/** By broker: the browser client's short-lived credential. */
export const passes = new Map<string, Schema["Credential"]>();

/** So that a new broker's first page has working snippets. Without it, that page offers to make one. */
export async function makeFirstCredential(broker: string): Promise<void> {
  const made = body(
    api.POST("/api/v1/brokers/{broker}/credentials", { params: { path: { broker } }, body: {} }),
  );
  await made.then((credential) => freshCredentials.set(broker, credential), console.error);
}

export function forgetBroker(broker: string): void {
  freshCredentials.delete(broker);
  passes.delete(broker);
}

export function forgetAll(): void {
  hub.removeAll();
  freshCredentials.clear();
  passes.clear();
  queries.removeQueries({ predicate: ({ queryKey }) => queryKey[0] !== ENTRANCE[0] });
}
