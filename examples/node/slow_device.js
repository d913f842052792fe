// A slow device asks for five commands at a time, and the broker holds the rest of a burst of 30.
import { setTimeout as sleep } from "node:timers/promises";
import { parser } from "mqtt-packet";
import { connect, tag } from "./common.js";

const commands = `${tag}/commands`;

const device = await connect("device", { properties: { receiveMaximum: 5 } });
await device.subscribeAsync(commands, { qos: 1 });

// MQTT.js reads no further while it handles a message, so count the arrivals on its socket.
let unacknowledged = 0;
const arrivals = parser({ protocolVersion: 5 });
arrivals.on("packet", ({ cmd }) => cmd === "publish" && unacknowledged++);
device.stream.on("data", (bytes) => arrivals.parse(bytes));

// It sends PUBACK when handleMessage calls back.
let acknowledge;
device.handleMessage = (_packet, callback) => (acknowledge = callback);

// Each command has a connection of its own, under one client id, as from a cron job.
for (let number = 1; number <= 30; number++) {
  const sender = await connect("sender");
  await sender.publishAsync(commands, `command ${number}`, { qos: 1 });
  await sender.endAsync();
}
console.log("sent 30 commands before the device finished one");

for (let count = 0; count < 30; count++) {
  const command = await device.receive();
  await sleep(30); // The work.
  console.log(`${command.payload} done, ${unacknowledged} unacknowledged`);
  unacknowledged--;
  acknowledge(); // This makes room for one more.
}
await device.endAsync();
