/** The byte stream under an MQTT connection. */

import type { Outcome, ConnectionSettings } from "./model";
import { failure } from "./reasons";

export interface Transport {
  write(bytes: Uint8Array): void;
  /** Bytes that have been written but not yet sent. */
  backlog(): number;
  /** Pending bytes are still sent. No event follows. */
  close(): void;
}

export interface TransportEvents {
  opened(): void;
  received(bytes: Uint8Array): void;
  /** `outcome` is unset if the peer closed without an error. */
  closed(outcome?: Outcome): void;
}

/** Opens a transport. Invalid settings throw an error for the user. No event fires before it returns. */
export type Dialer = (settings: ConnectionSettings, events: TransportEvents) => Transport;

/** A browser's WebSocket. */
export const dialWebSocket: Dialer = ({ url }, events) => {
  if (!/^wss?:\/\//i.test(url)) throw new Error("A browser can only use an address with ws:// or wss://.");
  if (!URL.canParse(url) || url.includes("#")) throw new Error("Write the address as ws://host:port/path.");
  if (location.protocol === "https:" && !/^wss:|^ws:\/\/(localhost|127\.0\.0\.1|\[::1])[:/]/i.test(url))
    throw new Error("A page with HTTPS can only use an address with wss://.");
  const socket = new WebSocket(url, "mqtt");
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
      socket.onopen = null;
      socket.onmessage = null;
      socket.onclose = null;
      socket.close();
    },
  };
};
