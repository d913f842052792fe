/** Which broker a connection of the browser client leads to. */

import type { Schema } from "@weirmq/client/api";
import type { ConnectionSettings } from "@weirmq/client/model";

/** MQTT over WebSocket on the portal's own port. */
export function ownAddress(): string {
  return `${location.origin.replace(/^http/, "ws")}/mqtt`;
}

/** What to tell the user, if these settings may lead to another broker than the one whose page they are on. */
export function describeDetour(
  { url, username, isAnonymous }: ConnectionSettings,
  page: { broker: string; suppliesLogin: boolean },
  { sandbox }: Schema["Entrance"],
): string | undefined {
  const isWithoutLogin = username === "" && (isAnonymous || !page.suppliesLogin);
  const risk = isWithoutLogin
    ? " Without a login, it may join a public broker where anyone can read it."
    : "";
  if (url !== ownAddress())
    return `This connection does not use the portal's own address, so it may not lead to the broker ${page.broker}.${risk}`;
  if (isWithoutLogin) {
    const joined = `Without a login this connection joins the broker ${sandbox}, where anyone can read it, and not ${page.broker}.`;
    return sandbox && sandbox !== page.broker ? joined : undefined;
  }
  const selected = username === "" ? page.broker : (/@([a-z0-9-]{1,63})$/.exec(username)?.[1] ?? "default");
  return selected === page.broker
    ? undefined
    : `This connection's username selects the broker ${selected}, and not ${page.broker}.`;
}
