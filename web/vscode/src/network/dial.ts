/** TCP, TLS, WebSocket and secure WebSocket, on Node.js. */

import { connect as connectTcp, isIP } from "node:net";
import type { Duplex } from "node:stream";
import { type ConnectionOptions, connect as connectTls } from "node:tls";
import type { Dialer, Transport, TransportEvents } from "@weirmq/client/transport";
import { WebSocket, createWebSocketStream } from "ws";
import type { Tls } from "../model";
import { loadTls } from "./certificates";
import { explain } from "./errors";

/** The other names that MQTT tools have for the schemes. */
const ALIASES: Record<string, string> = { "tcp:": "mqtt:", "ssl:": "mqtts:", "tls:": "mqtts:" };
const SCHEMES = ["mqtt:", "mqtts:", "ws:", "wss:"];
/** How long pending output may take to be sent after a close. */
const LINGER_MS = 2000;

/** Throws an error for the user if the address is not a broker's URL. */
function parse(address: string): URL {
  const text = address.trim().replace(/^(?!\w+:\/\/)/, "mqtt://");
  const url = URL.canParse(text) ? new URL(text) : undefined;
  if (url) url.protocol = ALIASES[url.protocol] ?? url.protocol;
  if (url?.hostname && SCHEMES.includes(url.protocol)) return url;
  throw new Error("Write the address as mqtt://, mqtts://, ws:// or wss://, a host, and a port if need be.");
}

/** With its scheme. Throws like {@link parse}. */
export function normalizeAddress(address: string): string {
  return parse(address).href;
}

/** Reads the profile's files. If one is invalid, the returned dialer throws that error. */
export async function prepareDialer(address: string, tls: Tls): Promise<Dialer> {
  try {
    const url = parse(address);
    const options = url.protocol === "mqtts:" || url.protocol === "wss:" ? await loadTls(tls) : {};
    return (_, events) => openTransport(url, options, events);
  } catch (error) {
    return () => {
      throw error;
    };
  }
}

function open(url: URL, options: ConnectionOptions, opened: () => void): Duplex {
  const host = url.hostname.replace(/^\[|]$/g, "");
  if (url.protocol === "mqtt:")
    return connectTcp({ host, port: Number(url.port || 1883), noDelay: true }, opened);
  if (url.protocol === "mqtts:") {
    const servername = options.servername ?? (isIP(host) ? undefined : host);
    return connectTls({ ...options, host, port: Number(url.port || 8883), servername }, opened).setNoDelay();
  }
  const socket = new WebSocket(url, "mqtt", { ...(options as object), perMessageDeflate: false });
  return createWebSocketStream(socket.once("open", opened));
}

function openTransport(url: URL, options: ConnectionOptions, events: TransportEvents): Transport {
  let isClosed = false;
  const stream = open(url, options, () => {
    if (!isClosed) events.opened();
  });
  const end = (error?: Error) => {
    if (!isClosed) events.closed(error && explain(error, url));
  };
  // Other extensions share this thread. Pausing for as long as parsing took limits a flood to half of it.
  let busyMs = 0;
  stream.on("data", (bytes: Buffer) => {
    const start = performance.now();
    if (!isClosed) events.received(bytes);
    busyMs += performance.now() - start;
    if (busyMs < 5) return;
    stream.pause();
    setTimeout(() => stream.resume(), busyMs);
    busyMs = 0;
  });
  // Where a TLS handshake is cut short, the error that says so comes just after the end.
  stream
    .on("error", end)
    .on("end", () => setImmediate(end))
    .on("close", () => end());
  return {
    write: (bytes) => void stream.write(bytes),
    backlog: () => stream.writableLength,
    close() {
      isClosed = true;
      stream.end();
      setTimeout(() => stream.destroy(), LINGER_MS).unref();
    },
  };
}
