/** This tab's state for the signed-in account. Its passwords are only ever in memory. */

import { type Schema, responseBody } from "@weirmq/client/api";
import { ConnectionManager } from "@weirmq/client/manager";
import { Store } from "@weirmq/client/store";
import { dialWebSocket } from "@weirmq/client/transport";
import { SIGN_IN_STATE_KEY, api, queries } from "./queries";

/** The browser client's connections. They stay open while the user visits other pages. */
export const store = new Store();
export const connectionManager = new ConnectionManager(() => dialWebSocket, store.apply);

/** By broker: the credential that this tab created last, with its password. */
export const freshCredentials = new Map<string, Schema["Credential"]>();
/** By broker: the browser client's short-lived credential. */
export const temporaryCredentials = new Map<string, Schema["Credential"]>();

/** Gives a new broker's Connect page working snippets. If it fails, that page offers to create a credential. */
export async function makeFirstCredential(broker: string): Promise<void> {
  const made = responseBody(
    api.POST("/api/v1/brokers/{broker}/credentials", { params: { path: { broker } }, body: {} }),
  );
  await made.then((credential) => freshCredentials.set(broker, credential), console.error);
}

let lastSignedIn: string | undefined;

/** For an account that has signed in from this window. */
export function showAccount(signInState: Schema["Entrance"], account: Schema["Account"]): void {
  lastSignedIn = account.name;
  queries.setQueryData(SIGN_IN_STATE_KEY, { ...signInState, account });
}

/** For an account that may be new. Gives the page to go to. */
export async function welcome(
  signInState: Schema["Entrance"],
  { account, broker }: Schema["SignedUp"],
  isInvited: boolean,
): Promise<string> {
  if (broker && !isInvited) await makeFirstCredential(broker);
  showAccount(signInState, account);
  if (!broker) return "/";
  return isInvited ? `/brokers/${broker}` : `/brokers/${broker}/connect`;
}

export function hasSignedInHere(name: string): boolean {
  return lastSignedIn === name;
}

export function forgetBroker(broker: string): void {
  freshCredentials.delete(broker);
  temporaryCredentials.delete(broker);
  const own = store.all().filter(({ id }) => id.startsWith(`brokers/${broker}/`));
  own.forEach(({ id }) => connectionManager.dispatch(id, { type: "remove" }));
}

export function forgetAll(): void {
  connectionManager.removeAll();
  freshCredentials.clear();
  temporaryCredentials.clear();
  queries.removeQueries({ predicate: ({ queryKey }) => queryKey[0] !== SIGN_IN_STATE_KEY[0] });
}
