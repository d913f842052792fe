// Two commands wait for a device that is offline. One expires before the device is back.
import { setTimeout as sleep } from "node:timers/promises";
import { connect, tag } from "./common.js";

const commands = `${tag}/commands`;

let device = await connect("device", { properties: { sessionExpiryInterval: 60 } });
await device.subscribeAsync(commands, { qos: 1 });
await device.endAsync();
console.log("the device is offline");

const sender = await connect("sender");
for (const [text, seconds] of Object.entries({ "unlock the door": 1, "report the battery": 60 })) {
  await sender.publishAsync(commands, text, { qos: 1, properties: { messageExpiryInterval: seconds } });
  console.log(`sent '${text}', good for ${seconds} s`);
}
await sender.endAsync();

await sleep(2000);

// With no Session Expiry Interval this time, the session ends with the connection.
device = await connect("device", { clean: false });
const { payload, properties } = await device.receive();
console.log(`the device is back and got '${payload}', with ${properties.messageExpiryInterval} s left`);
await device.endAsync();
