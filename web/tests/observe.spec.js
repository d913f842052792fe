/** The pages that show what a broker is doing. */

import {
  button,
  connect,
  connectWith,
  expect,
  fill,
  group,
  messages,
  portalTest as test,
  publish,
  region,
  signUp,
  subscribe,
  tab,
} from "./harness.js";

test("a burst to a slow device is seen in its window and findings", async ({ page, server }) => {
  await signUp(page, await server.start(), "ada");
  await server.device("ada", "a-healthy-one");
  await tab(page, "Browser client");
  await connectWith(page, { Name: "Device", "Client id": "pump", "Receive Maximum": "5" });
  await subscribe(page, { Filter: "pump/commands", Acknowledge: "Never" });
  await expect(region(page, "Subscribe")).toContainText("Granted QoS 1");
  await connectWith(page, { Name: "Back end", "Client id": "back-end" }, "New connection");
  await expect(region(page, "Connection")).toContainText("back-end");
  await publish(
    page,
    { Burst: true, Topic: "pump/commands", Payload: "command {n}", Messages: "200" },
    "Send burst",
  );
  await expect(region(page, "Publish")).toContainText("200 of 200 acknowledged");

  await tab(page, "Clients");
  await expect(page.getByRole("row").nth(1)).toContainText(/pump.*Window full/);
  await page.getByRole("link", { name: "pump" }).click();
  await expect(page.getByLabel("Findings")).toContainText(
    /Window full.*Receive Maximum is 5.*195 are waiting/,
  );
  await expect(group(page, "Queue")).toContainText("195 waiting");
  await expect(group(page, "Window")).toContainText("5 of 5 in flight");
  await expect(page.locator(".slots .full")).toHaveCount(5);

  const acknowledge = async (pace) => {
    await tab(page, "Browser client");
    await button(page, "Device").click();
    await fill(page, { Acknowledge: pace });
    await page.goBack();
  };
  await acknowledge("After 2 s");
  await expect(group(page, "Queue")).not.toContainText("195");
  await expect(page.getByLabel("Findings")).toContainText("acknowledgements take");
  await acknowledge("At once");
  await expect(group(page, "Queue")).toContainText(/^Queue0 waiting/);
  await expect(page.locator(".slots .full")).toHaveCount(0);
  await tab(page, "Browser client");
  await expect(messages(page).first()).toContainText("command 200");
  await tab(page, "Overview");
  await expect(group(page, "Delivered")).toHaveText("Delivered200");
  await expect(group(page, "Sessions")).toContainText("3 of 200");
});

test("markup in a topic, client id and payload stays text on every page", async ({ page, server }) => {
  await signUp(page, await server.start(), "ada");
  const markup = (kind) => `<img src=x onerror=alert(1) id=${kind}><b>'"&amp;`;
  const [topic, id, payload] = [
    markup("topic"),
    `../%41?#\u202E${markup("id")}`,
    `<script>alert(2)</script>${markup("payload")}`,
  ];
  const shownId = id.replace("\u202E", "\\u{202e}");
  const sees = async (...texts) => {
    for (const text of texts) await expect(page.locator("main")).toContainText(text);
    await expect(page.locator("main").locator("img, b, script")).toHaveCount(0);
  };
  await connect(page);
  await tab(page, "Trace");
  await server.device("ada", "probe");
  await expect(async () => {
    await server.api("POST", "/brokers/ada/publish", { topic: "probe" });
    await expect(page.getByRole("listbox")).toBeVisible({ timeout: 500 });
  }).toPass();
  const device = await server.device("ada", id);
  await device.subscribeAsync([topic, `$share/g/${topic}`, `/${topic}`], { qos: 1 });
  await device.publishAsync(topic, payload, {
    qos: 1,
    retain: true,
    properties: { contentType: markup("type"), userProperties: { [markup("name")]: markup("value") } },
  });
  await sees(topic, shownId);

  await tab(page, "Browser client");
  await messages(page).first().click();
  await sees(topic, payload, markup("type"), markup("name"), markup("value"));
  await tab(page, "Retained");
  await page.getByRole("treeitem").click();
  await sees(topic, payload, shownId);
  await tab(page, "Shared groups");
  await sees(`$share/g/${topic}`, shownId, "100%, 1 message");
  await tab(page, "Explain");
  await fill(page, { Topic: topic });
  await button(page, "Explain").click();
  await sees("3 recipients", topic, shownId);
  await tab(page, "Clients");
  await page.getByRole("link", { name: shownId }).click();
  await sees("Topic near miss", topic, shownId);
  await button(page, "Kick").click();
  await button(page.getByRole("dialog"), "Kick").click();
  await expect.poll(() => device.connected).toBe(false);
});

test("the client list is paged and searched, and retained messages are browsed and deleted", async ({
  page,
  server,
}) => {
  await signUp(page, await server.start(), "ada");
  for (let number = 100; number < 160; number++) {
    await (
      await server.device("ada", `pump-${number}`)
    ).publishAsync(`site/${number}/state`, `on ${number}`, { qos: 1, retain: true });
  }
  await tab(page, "Clients");
  await expect(page.getByRole("row")).toHaveCount(51);
  await button(page, "Next page").click();
  await expect(page.getByRole("row")).toHaveCount(11);
  await page.getByRole("searchbox").fill("123");
  await expect(page.getByRole("row")).toHaveText([/Client id/, /pump-123/]);

  await tab(page, "Retained");
  for (const key of ["ArrowDown", "ArrowDown", "ArrowRight", "ArrowDown"])
    await page.getByRole("tree").press(key);
  await expect(page.getByLabel("Payload", { exact: true })).toHaveText("on 100");
  await button(page, "Delete").click();
  await button(page.getByRole("dialog"), "Delete").click();
  await expect(page.getByRole("treeitem").first()).toHaveText("site59 topics");
  await page.getByRole("searchbox").fill("a/#/b");
  await expect(page.getByRole("alert")).toContainText("# must fill the last level");

  server.process.kill();
  await expect(
    page.getByText("The server cannot be reached. What you see may be out of date.").first(),
  ).toBeVisible();
});
