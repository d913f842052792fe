/** TCP, TLS, WebSocket and secure WebSocket, on Node.js. */

import { connect as connectTcp, isIP } from "node:net";
import { unescape } from "node:querystring";
import type { Duplex } from "node:stream";
import { type ConnectionOptions, connect as connectTls } from "node:tls";
import type { Settings } from "@weirmq/client/model";
import type { Dialer, Transport, TransportEvents } from "@weirmq/client/transport";
import { WebSocket, createWebSocketStream } from "ws";
import type { Tls } from "../model";
import { loadTls } from "./certificates";
import { explain } from "./errors";

/** The other names that MQTT tools have for the schemes. */
const ALIASES: Record<string, string> = { "tcp:": "mqtt:", "ssl:": "mqtts:", "tls:": "mqtts:" };
const SCHEMES = ["mqtt:", "mqtts:", "ws:", "wss:"];
/** For what has been written to leave, once the session has ended. */
const LINGER_MS = 2000;

/** Throws, with words for the user, if it is no address of a broker. */
function parse(address: string): URL {
  const text = address.trim().replace(/^(?!\w+:\/\/)/, "mqtt://");
  const url = URL.canParse(text) ? new URL(text) : undefined;
  if (url) url.protocol = ALIASES[url.protocol] ?? url.protocol;
  if (url?.hostname && SCHEMES.includes(url.protocol)) return url;
  throw new Error("Write the address as mqtt://, mqtts://, ws:// or wss://, a host, and a port if need be.");
}

/** Takes a login out of an address, so that its password is kept as any other. */
export function splitLogin(address: string): Partial<Settings> {
  const url = parse(address);
  const given = { username: unescape(url.username), password: unescape(url.password) };
  url.username = url.password = "";
  return { url: url.href, ...Object.fromEntries(Object.entries(given).filter(([, value]) => value)) };
}

/** Reads the profile's files. If any is no good, the dialer says so. */
export async function prepareDialer(address: string, tls: Tls): Promise<Dialer> {
  try {
    const url = parse(address);
    const options = url.protocol === "mqtts:" || url.protocol === "wss:" ? await loadTls(tls) : {};
    return (_, events) => carry(url, options, events);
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

function carry(url: URL, options: ConnectionOptions, events: TransportEvents): Transport {
  let isClosed = false;
  const stream = open(url, options, () => isClosed || events.opened());
  const end = (error?: Error) => isClosed || events.closed(error && explain(error, url));
  // Other extensions share this thread. So a flood gets half of it, and the rest waits with the broker.
  let busyMs = 0;
  stream.on("data", (bytes: Buffer) => {
    const start = performance.now();
    if (!isClosed) events.received(bytes);
    if ((busyMs += performance.now() - start) < 5) return;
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
