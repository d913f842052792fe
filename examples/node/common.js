// What the examples share: where the broker is, and how to connect to it.
import { randomBytes } from "node:crypto";
import { on, once } from "node:events";
import mqtt from "mqtt";

const host = process.env.MQTT_HOST ?? "127.0.0.1";
const port = Number(process.env.MQTT_PORT ?? 1883);

// A sandbox is shared with other users, so topics and client ids start with a random tag.
export const tag = `example-${randomBytes(6).toString("hex")}`;

function fail(message) {
  console.error(message);
  process.exit(1);
}

setTimeout(() => fail(`Still waiting for ${host}:${port} after 60 s`), 60_000).unref();

/** An anonymous MQTT 5 client of MQTT.js, with `receive()` added for its next message. */
export async function connect(name, options = {}) {
  const client = mqtt.connect({
    host,
    port,
    clientId: `${tag}-${name}`,
    protocolVersion: 5,
    connectTimeout: 10_000,
    reconnectPeriod: 0,
    ...options,
  });
  client.on("error", (error) => fail(`Cannot connect to ${host}:${port}: ${error.message || error.code}`));
  client.on("close", () => client.disconnecting || fail(`${host}:${port} closed the connection`));

  // Listen before CONNACK: the messages of a resumed session come right behind it.
  const messages = on(client, "message");
  client.receive = async () => {
    const [, , packet] = (await messages.next()).value;
    return packet;
  };
  await once(client, "connect");
  return client;
}
