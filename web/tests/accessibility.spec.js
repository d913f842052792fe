/** Checks every page, with data, in a wide light window and a narrow dark one. Screenshots go to the test's output folder. */

import AxeBuilder from "@axe-core/playwright";
import {
  button,
  connect,
  expect,
  fill,
  messages,
  portalTest as test,
  publish,
  rules,
  signInAsOperator,
  signUp,
  tab,
} from "./harness.js";

const LAYOUTS = {
  wide: [{ width: 1280, height: 800 }, "light"],
  narrow: [{ width: 375, height: 740 }, "dark"],
};

async function populate(server) {
  const sensors = await server.device("greenhouse", "gateway");
  const pump = await server.device("greenhouse", "pump-7", { properties: { receiveMaximum: 5 } });
  await pump.subscribeAsync("pumps/7/commands", { qos: 1 });
  await pump.subscribeAsync("config/#", { qos: 1, nl: true, rh: 1 });
  pump.stream.pause();
  for (const name of ["worker-1", "worker-2"]) {
    await (await server.device("greenhouse", name)).subscribeAsync("$share/ingest/sensors/#", { qos: 1 });
  }
  await (
    await server.device("greenhouse", "display", { protocolVersion: 4 })
  ).subscribeAsync("Sensors/north/air");
  await server.device("greenhouse", "valve-2", { password: "wrong" }).catch(() => {});
  for (let number = 0; number < 120; number++)
    sensors.publish("pumps/7/commands", `{"run":${number}}`, { qos: 1 });
  for (const place of ["north", "south", "seedlings"]) {
    for (const kind of ["air", "soil"]) {
      await sensors.publishAsync(`sensors/${place}/${kind}`, '{"celsius":21.5,"humidity":64}', {
        qos: 1,
        retain: true,
      });
    }
  }
  return sensors;
}

for (const [layout, [viewport, colorScheme]] of Object.entries(LAYOUTS)) {
  test(`every page fits the screen and is accessible: ${layout}`, async ({ page, server }, info) => {
    test.slow();
    await page.setViewportSize(viewport);
    await page.emulateMedia({ colorScheme, reducedMotion: "reduce" });
    const inspect = async (name, text) => {
      await expect(page.locator("main")).toContainText(text);
      await expect(page.getByLabel("Loading")).toHaveCount(0);
      const isDialog = await page.getByRole("dialog").isVisible();
      await page.screenshot({ path: info.outputPath(`${name}.png`), fullPage: !isDialog, caret: "initial" });
      expect
        .soft(await page.evaluate(() => document.documentElement.scrollWidth), name)
        .toBeLessThanOrEqual(viewport.width);
      const { violations } = await new AxeBuilder({ page })
        .withTags(["wcag2a", "wcag2aa"])
        .setLegacyMode()
        .analyze();
      expect
        .soft(
          violations.flatMap(({ id, nodes }) => nodes.map(({ html }) => `${id}: ${html}`)),
          name,
        )
        .toEqual([]);
      if (isDialog) await page.keyboard.press("Escape");
    };
    const visit = async (name, text) => {
      await tab(page, name);
      await inspect(name.toLowerCase().replace(" ", "-"), text);
    };
    await server.start(undefined, 'anonymous = "sandbox"');
    for (const [path, text] of [
      ["login", "Sign in"],
      ["sign-up", "Create account"],
      ["sandbox", "mosquitto_sub"],
    ]) {
      await page.goto(`${server.url}/${path}`);
      await inspect(path, text);
    }
    await signUp(page, server, "greenhouse");
    await inspect("connect", "user-");
    await button(page, "New credential").click();
    await fill(page, { "Limit it with access rules": true });
    await inspect("credential", "Add a rule");
    await server.api("PUT", "/brokers/greenhouse/roles/device", { acl: rules("allow all devices/%u/#") });
    const fleet = { type: "x509", ca: await server.certificate("fleet"), role: "device" };
    await server.api("PUT", "/brokers/greenhouse/authenticators/fleet", fleet);
    await visit("Access", "Certificates from");
    await button(page, "New authenticator").click();
    await inspect("authenticator", "CRL");
    await connect(page);
    const sensors = await populate(server);
    await publish(page, { Topic: "lights/north", Payload: "on" });
    // Its arrival moves the rows.
    await expect(messages(page).first()).toContainText("lights/north");
    await messages(page).filter({ hasText: "sensors/seedlings/soil" }).click();
    await inspect("browser-client", "PUBACK 0x00");
    await sensors.publishAsync("sensors/seedlings/soil", '{"celsius":22.5,"humidity":64}', { qos: 1 });
    await fill(page, { "Last change": true });
    await inspect("changes", "22.5");
    await page.getByRole("radio", { name: "Plot" }).check();
    await inspect("plot", "2 values");
    await button(page, "Settings").click();
    await inspect("connection", "Leave a will");
    await visit("Clients", "Window full");
    await page.getByRole("link", { name: "pump-7" }).click();
    await inspect("client", "5 of 5 in flight");
    await visit("Shared groups", "worker-1");
    await tab(page, "Retained");
    await page.getByRole("treeitem", { name: "air" }).first().click();
    await inspect("retained", "Set by");
    const bridge = {
      type: "mqtt",
      url: "mqtt://localhost:1",
      out: [{ filter: "#", local_prefix: "sensors/" }],
    };
    await server.api("PUT", "/brokers/greenhouse/connectors/uplink", bridge);
    await tab(page, "Connectors");
    await page.getByRole("link", { name: "uplink" }).click();
    await inspect("connector", "It is failing");
    await button(page, "Edit").click();
    await inspect("connector-form", "at QoS 1 or below");
    await tab(page, "Trace");
    await expect(async () => {
      await sensors.publishAsync("sensors/north/air", "{}", { qos: 1 });
      await expect(page.getByRole("listbox")).toContainText("delivered", { timeout: 500 });
    }).toPass();
    await inspect("trace", "PUBACK");
    await tab(page, "Explain");
    await fill(page, { Topic: "sensors/north/air" });
    await button(page, "Explain").click();
    await inspect("explain", "Near miss");
    await visit("Overview", "Traffic this month");
    await visit("Settings", "100 connections");
    await page.getByRole("link", { name: "Account:" }).click();
    await inspect("account", "No tokens yet");
    await signInAsOperator(page, server);
    await inspect("brokers", "greenhouse");
    await visit("Accounts", "Manage");
    await button(page, "Manage").click();
    await inspect("manage", "unlimited");
  });
}
