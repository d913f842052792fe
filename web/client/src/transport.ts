/** What carries a session's bytes. */

import type { Outcome, Settings } from "./model";
import { failure } from "./reasons";

export interface Transport {
  write(bytes: Uint8Array): void;
  /** Bytes that have been written and have yet to leave. */
  backlog(): number;
  /** What has been written still leaves. No event follows. */
  close(): void;
}

export interface TransportEvents {
  opened(): void;
  received(bytes: Uint8Array): void;
  /** Without an outcome, the other end has simply closed. */
  closed(outcome?: Outcome): void;
}

/** It may throw, with words for the user, if the settings are no good. No event comes before it returns. */
export type Dialer = (settings: Settings, events: TransportEvents) => Transport;

/** A browser's WebSocket. */
export const dialWebSocket: Dialer = ({ url }, events) => {
  if (!/^wss?:\/\//i.test(url.trim()))
    throw new Error("A browser can only use an address with ws:// or wss://.");
  const socket = new WebSocket(url.trim(), "mqtt");
  let hasOpened = false;
  socket.binaryType = "arraybuffer";
  socket.onopen = () => {
    hasOpened = true;
    events.opened();
  };
  socket.onmessage = (event: MessageEvent<ArrayBuffer>) => events.received(new Uint8Array(event.data));
  socket.onclose = () => {
    const advice = "Check the address, the port and, for wss://, that this browser trusts the certificate.";
    events.closed(hasOpened ? undefined : failure("Cannot reach the server", advice));
  };
  return {
    write: (bytes) => socket.send(bytes),
    backlog: () => socket.bufferedAmount,
    close() {
      socket.onopen = socket.onmessage = socket.onclose = null;
      socket.close();
    },
  };
};
