/** A connector's life in the portal, with a web service on loopback. */

import { once } from "node:events";
import { createServer } from "node:http";
import { text } from "node:stream/consumers";
import {
  button,
  dialog,
  expect,
  fill,
  group,
  portalTest as test,
  region,
  signInAsOperator,
  tab,
} from "./harness.js";

test("a connector is previewed on a real message, shows its backlog and error, and recovers", async ({
  page,
  server,
}) => {
  const lines = [];
  let status = 503;
  const service = createServer(async (request, response) => {
    const body = await text(request);
    if (status === 204) lines.push(body);
    response.writeHead(status).end("<b>closed</b>");
  });
  await once(service.listen(0, "127.0.0.1").unref(), "listening");
  await signInAsOperator(page, await server.start());
  const sensor = await server.device("default", "sensor");
  await sensor.publishAsync("sensors/kitchen", '{"celsius":21.5}', { qos: 1, retain: true });
  await page.getByRole("link", { name: "default" }).click();
  await tab(page, "Connectors");

  await button(page, "New connector").click();
  await page.getByRole("radio", { name: "HTTP" }).check();
  const url = `http://127.0.0.1:${service.address().port}/write`;
  await fill(dialog(page), {
    Name: "points",
    URL: url,
    Filter: "sensors/#",
    Format: "InfluxDB's line protocol",
  });
  await expect(page.getByLabel("What is sent")).toContainText("mqtt,topic=sensors/kitchen celsius=21.5");
  await button(page, "Add a field").click();
  await fill(group(page, "Fields, in place of all values in the payload"), {
    "Name 1": "c",
    "Value 1": "${payload/kelvin}",
  });
  await expect(group(page, "Preview")).toContainText("its payload has no such value");
  await fill(dialog(page), { "Value 1": "${payload/celsius}", Headers: "Authorization: Token a-token" });
  await expect(page.getByLabel("What is sent")).toContainText(" c=21.5 ");
  await button(page, "Create connector").click();

  await expect(page.locator("main")).toContainText("Connected");
  await sensor.publishAsync("sensors/hall", '{"celsius":19}', { qos: 1 });
  await expect(region(page, "Messages")).toContainText(/1 message,.*503 Service Unavailable <b>closed<\/b>/);
  await button(page, "Pause").click();
  await expect(page.locator("main")).toContainText("It is paused, and 1 message waits");
  await button(page, "Test").click();
  await expect(page.locator("main")).toContainText("It accepts connections");

  await button(page, "Edit").click();
  await fill(dialog(page), { Measurement: "${topic.2}" });
  await expect(page.getByLabel("What is sent")).toContainText("hall,topic=sensors/hall c=19");
  await button(page, "Save").click();
  await expect(page.getByRole("dialog")).toBeHidden();
  await expect
    .poll(() => server.api("GET", "/brokers/default/connectors/points"))
    .toMatchObject({ paused: true, secrets: ["headers"] });
  status = 204;
  await page.reload();
  await button(page, "Resume").click();
  await expect(region(page, "Messages")).toContainText("0 messages");
  expect(lines).toEqual([expect.stringContaining("hall,topic=sensors/hall c=19 ")]);

  await button(page, "Delete").click();
  await button(dialog(page), "Delete").click();
  await expect(page.locator("main")).toContainText("No connectors yet");
  service.close();
});
