// A wall panel subscribes to chat, alarms and configuration, each with the option that suits it.
import { connect, tag } from "./common.js";

const [chat, alarm, config] = [`${tag}/chat`, `${tag}/alarm`, `${tag}/config`];

// Retained messages expire here, so that an interrupted run leaves none for long.
const retained = { qos: 1, retain: true, properties: { messageExpiryInterval: 60 } };

const office = await connect("office");
await office.publishAsync(alarm, "old smoke", retained);

const panel = await connect("panel");
await panel.subscribeAsync({
  [chat]: { qos: 1, nl: true }, // No Local: no echo of its own messages.
  [alarm]: { qos: 1, rh: 2 }, // Retain Handling 2: no alarm from before it subscribed.
  [config]: { qos: 1, rap: true }, // Retain As Published: live messages keep their retain flag.
});

await panel.publishAsync(chat, "hello from the panel", { qos: 1 });
await office.publishAsync(chat, "hello from the office", { qos: 1 });
await office.publishAsync(alarm, "new smoke", retained);
await office.publishAsync(config, "brightness 70", retained);

for (let count = 0; count < 3; count++) {
  const { topic, payload, retain } = await panel.receive();
  console.log(`${topic.replace(`${tag}/`, "")}: '${payload}', retain flag ${Number(retain)}`);
}
await panel.endAsync();

// An empty message clears the retained one.
for (const topic of [alarm, config]) await office.publishAsync(topic, "", retained);
await office.endAsync();
