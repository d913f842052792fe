// A request says where to answer and how to label the answer. User properties travel both ways.
import { connect, tag } from "./common.js";

const [requests, responses] = [`${tag}/requests`, `${tag}/responses`];

const sensor = await connect("sensor");
sensor.on("message", (_topic, payload, { properties }) => {
  const { responseTopic, correlationData, userProperties } = properties;
  console.log(`sensor got '${payload}' with unit:${userProperties.unit}`);
  sensor.publish(responseTopic, "21.5", {
    qos: 1,
    properties: { correlationData, userProperties: { room: "kitchen" } },
  });
});
await sensor.subscribeAsync(requests, { qos: 1 });

const caller = await connect("caller");
await caller.subscribeAsync(responses, { qos: 1 });
await caller.publishAsync(requests, "temperature?", {
  qos: 1,
  properties: {
    responseTopic: responses,
    correlationData: Buffer.from("request-1"),
    userProperties: { unit: "celsius" },
  },
});

const response = await caller.receive();
const { correlationData, userProperties } = response.properties;
console.log(`caller got '${response.payload}' for ${correlationData} with room:${userProperties.room}`);

await Promise.all([sensor.endAsync(), caller.endAsync()]);
