/** What the client must remember of a session from one connection to the next. */

import type { ConnectionSettings } from "./model";

export class SessionState {
  /** The ids of QoS 2 messages that were received and still await their PUBREL. */
  readonly awaitingPubrel = new Set<number>();
  /** The ids of QoS 2 publishes that the server may still hold. */
  readonly unreleased = new Set<number>();
  #identity?: string;
  #isKnown = false;

  /** Whether every subscription in the session was made from here. MQTT has no way to list them. */
  get isKnown(): boolean {
    return this.#isKnown;
  }

  /** Returns whether the session is the one of the last connection. */
  handleConnack(settings: ConnectionSettings, clientId: string, sessionPresent: boolean): boolean {
    const identity = JSON.stringify([brokerOf(settings), clientId]);
    const isSame = sessionPresent && identity === this.#identity;
    this.#identity = identity;
    if (!isSame) {
      this.awaitingPubrel.clear();
      this.unreleased.clear();
      this.#isKnown = !sessionPresent;
    }
    return isSame;
  }
}

/** Settings for which this differs may lead to different brokers, because a login can select one. */
export function brokerOf({ url, username, isAnonymous = false }: ConnectionSettings): string {
  return JSON.stringify([url, username, isAnonymous]);
}
