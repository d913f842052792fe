// Usage: node scenarios.js SCENARIO URL CA_FILE. It exits with 0 if the scenario holds.
import assert from "node:assert/strict";
import { on } from "node:events";
import { readFileSync } from "node:fs";
import mqtt from "mqtt";

const [scenario, url, caFile] = process.argv.slice(2);
const clients = [];

/** A connected client, with `take(n)` for its next messages. */
async function connect(options = {}) {
  const base = { protocolVersion: 5, reconnectPeriod: 0, ca: readFileSync(caFile) };
  const client = mqtt.connect(url, { ...base, ...options });
  const messages = on(client, "message");
  client.take = async (count) => {
    const packets = [];
    while (packets.length < count) packets.push((await messages.next()).value[2]);
    return packets;
  };
  clients.push(client);
  await new Promise((resolve, reject) => client.once("connect", resolve).once("error", reject));
  return client;
}

const texts = (packets) => packets.map((packet) => packet.payload.toString());

const scenarios = {
  async slowSubscriber() {
    const session = { clientId: "device", clean: false };
    const away = await connect({ ...session, properties: { sessionExpiryInterval: 600 } });
    await away.subscribeAsync("commands", { qos: 1 });
    await away.endAsync();
    const publisher = await connect();
    const sent = Array.from({ length: 200 }, (_, number) => String(number));
    await Promise.all(sent.map((text) => publisher.publishAsync("commands", text, { qos: 1 })));

    const device = await connect({ ...session, properties: { receiveMaximum: 5, topicAliasMaximum: 4 } });
    device.handleMessage = (_packet, done) => setImmediate(done);
    assert.deepEqual(texts(await device.take(200)), sent);
  },

  async sharedSubscription() {
    const workers = [await connect(), await connect()];
    for (const worker of workers) await worker.subscribeAsync("$share/workers/jobs", { qos: 1 });
    const publisher = await connect();
    for (const job of "123456") await publisher.publishAsync("jobs", job, { qos: 1 });
    assert.deepEqual(texts(await workers[0].take(3)), ["1", "3", "5"]);
    assert.deepEqual(texts(await workers[1].take(3)), ["2", "4", "6"]);
  },

  async requestResponse() {
    const [device, caller] = [await connect(), await connect()];
    await device.subscribeAsync("ask", { qos: 2 });
    await caller.subscribeAsync("answers/7", { qos: 2 });
    const correlationData = Buffer.from([0, 255]);
    const properties = { responseTopic: "answers/7", correlationData, userProperties: { trace: ["a", "b"] } };
    await caller.publishAsync("ask", "status", { qos: 2, properties });
    const [{ properties: request }] = await device.take(1);
    assert.deepEqual(request.userProperties.trace, ["a", "b"]);
    const echo = { correlationData: request.correlationData };
    await device.publishAsync(request.responseTopic, "up", { qos: 2, properties: echo });
    const [response] = await caller.take(1);
    assert.deepEqual(
      [String(response.payload), response.properties.correlationData],
      ["up", correlationData],
    );
  },

  async subscriptionOptions() {
    const [client, other] = [await connect(), await connect()];
    await other.publishAsync("alarms", "stale", { qos: 1, retain: true });
    await client.subscribeAsync({
      chat: { qos: 1, nl: true },
      alarms: { qos: 1, rh: 2 },
      config: { qos: 1, rap: true },
    });
    await client.publishAsync("chat", "own", { qos: 1 });
    for (const topic of ["chat", "alarms", "config"])
      await other.publishAsync(topic, "fresh", { qos: 1, retain: true });
    const got = (await client.take(3)).map(({ topic, payload, retain }) => `${topic} ${payload} ${retain}`);
    assert.deepEqual(got, ["chat fresh false", "alarms fresh false", "config fresh true"]);
  },
};

await scenarios[scenario]();
await Promise.all(clients.map((client) => client.endAsync()));
console.log("held");
