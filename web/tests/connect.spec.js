/** From sign-up to a first message, and credentials. */

import { symlinkSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import mqtt from "mqtt";
import {
  ROOT,
  button,
  connect,
  copy,
  expect,
  fill,
  messages,
  portalTest as test,
  region,
  signUp,
  tab,
} from "./harness.js";

test("the copied snippets of a new broker reach the browser client over every transport", async ({
  page,
  server,
}) => {
  await signUp(page, await server.start(), "ada");
  await tab(page, "Brokers");
  await button(page, "New broker").click();
  await fill(page, { Name: "greenhouse" });
  await button(page, "Create broker").click();
  await expect(region(page, "Credential")).toContainText("@greenhouse");
  const [download] = await Promise.all([
    page.waitForEvent("download"),
    page.getByText("Download ca.pem").click(),
  ]);
  await download.saveAs(join(server.folder, download.suggestedFilename()));
  symlinkSync(join(ROOT, "web/node_modules"), join(server.folder, "node_modules"));
  await connect(page);
  await tab(page, "Connect");

  for (const scheme of ["mqtt", "mqtts"]) {
    await fill(page, { Address: server.urls[scheme] });
    const before = await server.api("GET", "/brokers/greenhouse");
    const listener = server.spawn("sh", ["-c", `${await copy(page, "Subscribe")} -C 1`]);
    await expect
      .poll(async () => (await server.api("GET", "/brokers/greenhouse")).subscriptions)
      .toBe(before.subscriptions + 1);
    await server.run("sh", ["-c", await copy(page, "Publish")]);
    await expect.poll(() => listener.output).toBe("hello Hello from mosquitto_pub\n");
    await expect.poll(async () => (await server.api("GET", "/brokers/greenhouse")).sessions).toBe(1);
  }
  const programs = [
    ["Python", "hello.py", join(ROOT, "target/venv/bin/python")],
    ["MQTT.js", "hello.mjs", process.execPath],
  ];
  for (const [tool, file, runner] of programs) {
    await fill(page, { [tool]: true });
    for (const scheme of ["mqtt", "mqtts", "ws", "wss"]) {
      await fill(page, { Address: server.urls[scheme] });
      writeFileSync(join(server.folder, file), await copy(page, file));
      expect(await server.run(runner, [file])).toContain(`Hello from ${tool}`);
    }
  }
  await expect(page.getByText("10 messages published")).toBeVisible();

  await tab(page, "Browser client");
  for (const [sender, count] of Object.entries({ mosquitto_pub: 2, Python: 4, "MQTT.js": 4 })) {
    await expect(messages(page).filter({ hasText: `Hello from ${sender}` })).toHaveCount(count);
  }
});

test("the ESP32 snippet starts with TLS, a Receive Maximum of 5 and a larger buffer", async ({
  page,
  server,
}) => {
  await signUp(page, await server.start(), "ada");
  await fill(page, { ESP32: true });
  const code = await copy(page, "mqtt.c");
  expect(code).toContain(`.broker.address.uri = "${server.urls.mqtts}"`);
  expect(code).toContain(".broker.verification.certificate = ca_pem");
  expect(code).toContain(`.password = "${await copy(page, "the password")}"`);
  expect(code).toContain(".receive_maximum = 5");
  expect(code).toContain(".buffer.size = 16384");
  await expect(region(page, "Send a first message")).toContainText("idf.py add-dependency espressif/mqtt");
});

test("a credential's rules are made, corrected, reordered and revoked", async ({ page, server }) => {
  await signUp(page, await server.start(), "ada");
  const dialog = page.getByRole("dialog");
  await button(page, "New credential").click();
  await fill(dialog, {
    Username: "it's $(me)",
    "Only this client id": "pump",
    "Limit it with access rules": true,
  });
  await button(dialog, "Add a rule").click();
  await fill(dialog.getByRole("group", { name: "Rule 2" }), { Effect: "Deny", Filter: "a/#/b" });
  await button(dialog, "Create credential").click();
  await expect(dialog.getByRole("group", { name: "Rule 2" }).getByRole("alert")).toContainText(
    "# must fill the last level",
  );
  await fill(dialog.getByRole("group", { name: "Rule 2" }), { Filter: "devices/+/secret" });
  await button(dialog, "Create credential").click();
  await expect(region(page, "Credential")).toContainText("it's $(me)@ada");
  expect(await server.run("sh", ["-c", await copy(page, "Publish and receive")])).toContain(
    "devices/pump/hello Hello",
  );

  const login = { username: await copy(page, "the username"), password: await copy(page, "the password") };
  const pump = await mqtt.connectAsync(server.urls.mqtt, {
    ...login,
    clientId: "pump",
    protocolVersion: 5,
    reconnectPeriod: 0,
  });
  const post = (topic) =>
    pump.publishAsync(topic, "x", { qos: 1 }).then(
      () => 0,
      (error) => error.code,
    );
  expect([await post("devices/pump/secret"), await post("other")]).toEqual([0, 0x87]);

  const row = page.getByRole("row", { name: "it's $(me)" });
  await button(row, "Edit").click();
  await button(dialog.getByRole("group", { name: "Rule 2" }), "Move up").click();
  await button(dialog, "Save").click();
  await expect(dialog).toBeHidden();
  expect([await post("devices/pump/secret"), await post("devices/pump/state")]).toEqual([0x87, 0]);

  await button(row, "Revoke").click();
  await button(dialog, "Revoke").click();
  await expect(row).toBeHidden();
  await expect.poll(() => pump.connected).toBe(false);
  await expect(button(page, "Generate a credential")).toBeVisible();
});
