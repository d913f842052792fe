/** The packaged VS Code extension, in a real editor, against the real server. */

import { execFileSync } from "node:child_process";
import { once } from "node:events";
import { readFileSync, writeFileSync } from "node:fs";
import { connect, createServer } from "node:net";
import { join } from "node:path";
import { test } from "./editor.js";
import {
  ROOT,
  button,
  expect,
  fill,
  group,
  messages,
  publish,
  region,
  signInAsOperator,
  subscribe,
} from "./harness.js";

test.use({ viewport: { width: 1440, height: 900 } });
test.beforeAll(() =>
  execFileSync("npm", ["run", "package", "--workspace", "vscode"], { cwd: join(ROOT, "web") }),
);

const ACL = [{ effect: "allow", action: "all", filter: "sensors/#" }];

test("it shows a message, each refusal with its code, and keeps a profile without its password in the clear", async ({
  editor,
  server,
  page,
}) => {
  await server.start("");
  await editor.start();
  const { username, password } = await server.api("POST", "/brokers/default/credentials", { acl: ACL });
  const { panel } = editor;
  await editor.connect({
    Name: "Lab",
    Address: server.urls.mqtt,
    Username: username,
    Password: "wrong",
    "Client id": "desk",
  });
  await expect(region(panel, "Connection")).toContainText(
    /CONNACK 0x86 Bad User Name or Password.*Stop, and check/,
  );
  await expect(editor.row("Lab")).toContainText("CONNACK 0x86");

  await editor.reconnect({ Password: password });
  await expect(region(panel, "Connection")).toContainText(/CONNACK 0x00.*Receive Maximum1024/);
  await subscribe(panel, { Filter: "private/#" });
  await expect(region(panel, "Subscribe")).toContainText(/SUBACK 0x87 Not authorized.*access rules/);
  await expect(editor.row("private/#")).toContainText("SUBACK 0x87");
  await subscribe(panel, { Filter: "sensors/#" });
  await expect(region(panel, "Subscribe")).toContainText("SUBACK 0x01");
  const device = await server.device("default", "probe");
  await device.publishAsync("sensors/north", '{"celsius":21.5}', {
    properties: { userProperties: { unit: "C" } },
  });
  await messages(panel).filter({ hasText: "celsius" }).click();
  await expect(panel.getByRole("group", { name: "Message", exact: true })).toContainText("unitC");
  await editor.row(/^sensors \(/).click();
  await expect(editor.row("sensors/north")).toContainText("21.5");

  await publish(panel, { Topic: "private/x", QoS: "2" });
  await expect(region(panel, "Publish")).toContainText("PUBREC 0x87");
  await publish(
    panel,
    { Burst: true, Topic: "sensors/burst", Payload: "{n}", Messages: "300" },
    "Send burst",
  );
  await expect(region(panel, "Connection")).toContainText("301 received");
  await subscribe(panel, { Filter: "sensors/other" });
  // The editor loses a click on a row that it is redrawing.
  await expect(async () => {
    await editor.act("sensors/other", "Unsubscribe");
    await expect(region(panel, "Subscribe")).toContainText("UNSUBACK 0x00", { timeout: 10_000 });
  }).toPass();
  await server.api("POST", "/brokers/default/clients/desk/kick");
  await expect(region(panel, "Connection")).toContainText("DISCONNECT 0x98 Administrative action");

  // A new window has the profile, its password and its subscription.
  await expect.poll(() => stored(page)).toContain("sensors/#");
  await expect.poll(() => stored(page)).not.toContain("sensors/other");
  expect((await stored(page)) + readFileSync(join(editor.home, "User/settings.json"))).not.toContain(
    password,
  );
  await page.reload();
  await editor.act("Lab", "Connect");
  await expect(region(panel, "Subscribe")).toContainText(/sensors\/#.*SUBACK 0x01/);
});

/** Everything that the editor stores in the browser for its extensions. */
function stored(page) {
  return page.evaluate(async () => {
    const done = (request) => new Promise((resolve) => (request.onsuccess = () => resolve(request.result)));
    const base = await done(indexedDB.open("vscode-web-state-db-global"));
    const rows = await done(base.transaction("ItemTable").objectStore("ItemTable").getAll());
    base.close();
    return JSON.stringify([rows, localStorage]);
  });
}

test("it connects over every transport, and says what is wrong with a host or a certificate", async ({
  editor,
  server,
}) => {
  const pair = (name, ...more) => {
    const args = [
      "req",
      "-x509",
      "-newkey",
      "ec",
      "-pkeyopt",
      "ec_paramgen_curve:P-256",
      "-subj",
      `/CN=${name}`,
    ];
    return server.run("openssl", [...args, "-out", `${name}.pem`, "-keyout", `${name}.key`, ...more]);
  };
  const file = (name) => join(server.folder, name);
  await pair("devices", "-nodes");
  await pair(
    "desk",
    "-CA",
    "devices.pem",
    "-CAkey",
    "devices.key",
    "-passout",
    "pass:sesame",
    "-addext",
    "basicConstraints=CA:FALSE",
  );
  await server.run(
    "openssl",
    "pkcs12 -export -in desk.pem -inkey desk.key -passin pass:sesame -passout pass:sesame -out desk.p12".split(
      " ",
    ),
  );
  await server.start(
    'allow_anonymous = true\n[[listeners]]\nurl = "mqtts://127.0.0.2:0"\nclient_ca = "devices.pem"',
  );
  const [mutual, mqtts] = server.process.output.match(/mqtts:\S+/g);
  writeFileSync(file("saved.pem"), "\uFEFF" + readFileSync(server.ca, "utf8").replaceAll("\n", "\r\n"));
  const gone = createServer().listen(0, "127.0.0.1");
  await once(gone, "listening");
  const closed = `127.0.0.1:${gone.address().port}`;
  gone.close();

  await editor.start();
  await editor.connect({ Address: "http://127.0.0.1" });
  await expect(editor.notifications).toContainText("Write the address as mqtt://");
  await editor.saveAndConnect({ Address: closed });
  const connection = region(editor.panel, "Connection");
  await expect(connection).toContainText("Nothing listens there");
  for (const [settings, text] of [
    [{ Address: server.urls.ws, Version: "MQTT 3.1.1" }, /3\.1\.1 at ws:.*CONNACK 0x00 Connection Accepted/],
    [{ Address: `${server.urls.http.replace("http", "ws")}/healthz`, Version: "MQTT 5" }, "often /mqtt"],
    [{ Address: server.urls.mqtt.replace("mqtt", "mqtts") }, "does not answer with TLS"],
    [{ Address: mqtts }, "The certificate is not trusted"],
    [{ "CA file": file("c.toml") }, "is not a certificate"],
    [{ "CA file": file("saved.pem"), "Server name": "elsewhere" }, "for another name"],
    [{ "Server name": "" }, /at mqtts:.*CONNACK 0x00/],
    [{ Address: server.urls.wss }, /at wss:.*CONNACK 0x00/],
    [{ Address: mutual }, "wants a client certificate"],
    [{ "Client certificate": file("desk.pem"), "Client key": file("desk.key") }, "Check its passphrase"],
    [{ "Key passphrase": "sesame" }, /127\.0\.0\.2.*CONNACK 0x00/],
    [{ "Client key": file("devices.key") }, "does not belong"],
    [{ "Client certificate": file("desk.p12"), "Client key": "" }, "CONNACK 0x00"],
  ]) {
    await editor.reconnect(settings);
    await expect(connection).toContainText(text);
  }
});

test("with a token it lists brokers, connects in one step, publishes from the editor and shows findings", async ({
  editor,
  server,
  page,
}, info) => {
  await server.start("");
  await server.api("POST", "/brokers", { name: "greenhouse", plan: "unlimited" });
  const pump = await server.device("greenhouse", "pump-7", { properties: { receiveMaximum: 5 } });
  await pump.subscribeAsync("pumps/7/#", { qos: 1 });
  const image = Buffer.from(Array.from({ length: 70_000 }, (_, index) => index % 251));
  writeFileSync(join(editor.work, "firmware.bin"), image);
  writeFileSync(join(editor.work, "command.txt"), "run 5\nstop");
  await editor.start();
  for (const token of ["wrong", ` ${server.token} `]) {
    await editor.command("WeirMQ: Add Server");
    await editor.answer("address of its portal", `${server.url}/brokers/greenhouse`);
    await editor.answer("API token", token);
    if (token === "wrong") await expect(editor.notifications).toContainText("The token is wrong");
  }
  await editor.act("greenhouse unlimited", "Connect to a Broker with New Credentials");
  const { panel } = editor;
  await expect(region(panel, "Subscribe")).toContainText("SUBACK 0x01");

  await editor.pick("command.txt", "command.txt");
  await expect(page.locator(".view-lines")).toContainText("stop");
  await page.keyboard.press("Shift+End");
  await editor.command("WeirMQ: Publish Selection");
  await editor.answer("QoS 1", "pumps/7/commands");
  await expect(editor.notifications).toContainText("pumps/7/commands: PUBACK 0x00 Success");
  await page.getByRole("tab", { name: "Explorer" }).click();
  await editor.row("firmware.bin").click({ button: "right" });
  await page.getByRole("menuitem", { name: "Publish File over MQTT" }).hover();
  await page.keyboard.press("Enter");
  await editor.answer("68.4 KiB", "pumps/7/firmware");
  await expect.poll(() => pump.got.length).toBe(2);
  expect([String(pump.got[0].payload), pump.got[1].payload.equals(image)]).toEqual(["run 5", true]);

  await page.getByRole("tab", { name: "WeirMQ" }).click();
  await editor.command("WeirMQ: Open Connection");
  await button(panel, "Use the selection").click();
  await expect(panel.getByLabel("Payload", { exact: true })).toHaveValue("run 5");
  pump.stream.pause();
  await publish(panel, { Burst: true, Topic: "pumps/7/commands" }, "Send burst");
  await expect(region(panel, "Publish")).toContainText("200 of 200");
  await editor.act("greenhouse unlimited", "Show a Client's Findings");
  await page.getByRole("option", { name: "pump-7" }).click();
  await expect(panel.getByLabel("Findings")).toContainText(/Window full.*195 are waiting/);
  await page.screenshot({ path: info.outputPath("findings.png") });

  await editor.command("WeirMQ: Delete Connection");
  await button(page.getByRole("dialog"), "Delete and Revoke").click();
  await expect(page.getByText("Connect to any MQTT broker")).toBeVisible();
  expect((await server.api("GET", "/brokers/greenhouse/credentials")).items).toHaveLength(1);
});

test("it can be used during a flood, and shows markup as text", async ({ editor, server, page }) => {
  await server.start("allow_anonymous = true");
  await editor.start();
  const { panel } = editor;
  await editor.connect({ Address: server.urls.mqtt });
  await subscribe(panel, { Filter: "#" });
  await expect(region(panel, "Subscribe")).toContainText("SUBACK 0x01");
  const device = await server.device("default", "flood");
  const markup = "<img src=x> [run](command:workbench.action.reloadWindow) $(bug)";
  await device.publishAsync(markup, markup);
  await expect(messages(panel)).toContainText(markup);
  await expect(editor.row("<img src=x>")).toContainText(/\[run].?\(command/);
  for (let number = 0; number < 100_000; number++)
    device.publish(`flood/${number % 12_000}`, `number ${number}`, { qos: number % 10 ? 0 : 1 });
  await publish(panel, { Topic: "meanwhile" });
  await expect(region(panel, "Connection")).toContainText("100,002 received, 1 sent");
  await editor.row(/^flood \(/).click();
  await expect(editor.row("flood/0 (")).toBeVisible();

  // A panel that is opened again has what came before.
  await editor.command("View: Close All Editors");
  await expect(page.locator("iframe.webview:visible")).toHaveCount(0);
  await editor.row("flood/1 (").click();
  await expect(panel.getByRole("group", { name: "Message", exact: true })).toContainText("number 96001");
  await expect(region(panel, "Messages")).toContainText("Only the first 10,000 topics are kept");
});

test("a profile keeps its subscriptions and its secrets, and says when its connection has old settings", async ({
  editor,
  server,
  page,
}, info) => {
  await server.start("");
  await server.api("POST", "/brokers/default/credentials", { username: "bob", password: "1234#secret" });
  const { hostname, port, host } = new URL(server.urls.mqtt);
  // It passes the CONNECT on, and drops the link at the next packet.
  const cutter = createServer((client) => {
    const broker = connect(port, hostname);
    broker.on("error", () => {}).pipe(client.on("error", () => {}));
    client.once(
      "data",
      (bytes) =>
        broker.write(bytes) && client.once("data", () => [client, broker].forEach((one) => one.destroy())),
    );
  });
  await once(cutter.listen(0, "127.0.0.1").unref(), "listening");
  await editor.start();
  const { panel } = editor;
  await editor.connect({ Name: "Lab", Address: `mqtt://bob:1234#secret@${host}` });
  await expect(region(panel, "Connection")).toContainText(`at mqtt://${host}`);
  await subscribe(panel, { Filter: "first" });
  await expect(region(panel, "Subscribe")).toContainText("SUBACK 0x01");
  for (const payload of ["20", "21.5"]) await publish(panel, { Topic: "first", Payload: payload });
  await expect(messages(panel)).toHaveCount(2);
  await messages(panel).first().click();
  await fill(group(panel, "Message"), { Plot: true });
  await expect(panel.getByRole("figure")).toContainText("Now 21.5. 2 values");
  // The result is in view without any scrolling.
  const frame = await page.locator("iframe.webview:visible").boundingBox();
  const result = await region(panel, "Publish").getByText("PUBACK 0x00").boundingBox();
  const top = await region(panel, "Connection").boundingBox();
  expect([top.y >= frame.y, result.y + result.height <= frame.y + frame.height]).toEqual([true, true]);
  await page.screenshot({ path: info.outputPath("extension.png") });
  await publish(panel, { Request: true, Topic: "nobody" }, "Send request");
  await expect(region(panel, "Publish")).toContainText("No matching subscribers");

  await button(panel, "Settings").click();
  await fill(panel, { Address: `127.0.0.1:${cutter.address().port}` });
  await button(panel, "Save").click();
  await expect(region(panel, "Connection")).toContainText(/Connected.*still uses the old ones/);
  await expect(editor.row("Lab")).toContainText(`old settings, mqtt://${host}`);
  await button(panel, "Reconnect").click();
  await expect(region(panel, "Subscribe")).toContainText("The connection ended before an answer");
  await editor.reconnect({ Address: host, "Client id": "" });
  await expect(region(panel, "Subscribe").getByRole("listitem")).toHaveText([/first.*SUBACK 0x01/]);
  await expect.poll(() => stored(page)).not.toContain(String(cutter.address().port));
  expect(await stored(page)).not.toMatch(/1234#secret|responses\//);

  const other = await editor.newWindow();
  await other.act("Lab", "Connect");
  await subscribe(other.panel, { Filter: "second" });
  await expect.poll(() => stored(page)).toContain("second");
  await button(panel, "Settings").click();
  await other.reconnect({ Name: "Bench" });
  await expect(editor.row("Bench")).toBeVisible();
  await editor.saveAndConnect({ "Keep Alive (s)": "77" });
  await expect(panel.getByRole("alert")).toContainText("Another window has changed these settings");
  await expect(panel.getByLabel("Name", { exact: true })).toHaveValue("Bench");
  await button(panel, "Cancel").click();
  await subscribe(panel, { Filter: "third" });
  await button(panel, "Reconnect").click();
  await expect(region(panel, "Subscribe").getByRole("listitem").filter({ hasText: "SUBACK" })).toContainText([
    "first",
    "third",
    "second",
  ]);
});

test("its views follow the server and a new token, and it reports a credential that it cannot revoke", async ({
  editor,
  server,
  page,
}) => {
  await server.start("");
  const operator = await page.context().newPage();
  await signInAsOperator(operator, server);
  await operator.close();
  const headers = { "x-weirmq-portal": "1" };
  const tokens = `${server.url}/api/v1/account/tokens`;
  const addServer = async (broker) => {
    const made = await (
      await page.request.post(tokens, { headers, data: { name: "editor", broker } })
    ).json();
    await editor.command("WeirMQ: Add Server");
    await editor.answer("address of its portal", server.url);
    await editor.answer("API token", made.token);
    return made.id;
  };
  await editor.start();
  const first = await addServer();
  await expect(editor.row("default unlimited")).toBeVisible();
  await server.api("POST", "/brokers", { name: "greenhouse" });
  await editor.row("greenhouse unlimited").hover();
  await button(editor.row("greenhouse unlimited"), "Connect to a Broker with New Credentials").dblclick();
  await expect(editor.row("greenhouse unlimited")).toContainText("1 connection");
  const credentials = async () => (await server.api("GET", "/brokers/greenhouse/credentials")).items;
  expect(await credentials()).toHaveLength(1);

  await server.device("default", "pump");
  await editor.act("default unlimited", "Show a Client's Findings");
  await page.getByRole("option", { name: "pump" }).click();
  await expect(editor.panel.locator("main")).toContainText("nothing wrong");
  await page.request.delete(`${tokens}/${first}`, { headers });
  await expect(editor.panel.getByRole("alert")).toContainText("The token is wrong");
  await addServer("default");
  await expect(editor.panel.locator("main")).toContainText("nothing wrong");

  await editor.command("WeirMQ: Delete Connection");
  await button(page.getByRole("dialog"), "Delete and Revoke").click();
  await expect(editor.notifications).toContainText("The credential was not revoked");
  await expect(editor.row(/^greenhouse ws:/)).toBeVisible();
  expect(await credentials()).toHaveLength(1);
});
