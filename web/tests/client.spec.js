/** The browser client. */

import {
  button,
  connect,
  connectWith,
  expect,
  fill,
  messages,
  portalTest as test,
  publish,
  region,
  signInAsOperator,
  signUp,
  subscribe,
  tab,
} from "./harness.js";

test("the sandbox works without an account, over the portal's own HTTPS port", async ({
  browser,
  server,
}) => {
  const subject = ["-subj", "/CN=localhost", "-addext", "subjectAltName=IP:127.0.0.1"];
  await server.run("openssl", [
    "req",
    "-x509",
    "-newkey",
    "rsa:2048",
    "-nodes",
    "-keyout",
    "k.pem",
    "-out",
    "c.pem",
    ...subject,
  ]);
  await server.start('[http]\ncert = "c.pem"\nkey = "k.pem"', 'anonymous = "sandbox"');
  const page = await browser.newPage({ ignoreHTTPSErrors: true });
  await page.goto(server.url);
  await page.getByText("try the public sandbox").click();
  await button(page, "Connect").click();
  await expect(region(page, "Connection")).toContainText(`${server.url.replace("https", "wss")}/mqtt`);
  await expect(page.getByLabel("Announced limits")).toContainText(
    "Receive Maximum32Maximum Packet Size256 KiB",
  );
  await publish(page, { Topic: "hello/there", Payload: "anyone" });
  await expect(messages(page)).toHaveText([/hello\/there.*anyone/]);
  await signInAsOperator(page, server);
  expect(await page.context().cookies()).toMatchObject([{ name: "__Host-weirmq", secure: true }]);
});

test("each reason code is shown by number and name where it happened", async ({ page, server }) => {
  await signUp(page, await server.start(), "ada");
  const acl = [{ effect: "allow", action: "all", filter: "open/#" }];
  const { username, password } = await server.api("POST", "/brokers/ada/credentials", { acl });
  const [connection, subscribing, publishing] = ["Connection", "Subscribe", "Publish"].map((name) =>
    region(page, name),
  );
  await tab(page, "Browser client");
  await connectWith(page, { Username: username, Password: "wrong", "Client id": "pump" });
  await expect(connection).toContainText("CONNACK 0x86 Bad User Name or Password");
  await connectWith(page, { Version: "MQTT 3.1.1" }, "Settings");
  await expect(connection).toContainText("CONNACK 0x04 Bad user name or password");
  await connectWith(page, { Password: password }, "Settings");
  await subscribe(page, { Filter: "closed" });
  await expect(subscribing).toContainText("SUBACK 0x80 Failure");

  await connectWith(page, { Version: "MQTT 5" }, "Settings");
  await expect(connection).toContainText("CONNACK 0x00 Success");
  await subscribe(page, { Filter: "closed" });
  await expect(subscribing).toContainText(/SUBACK 0x87 Not authorized.*rules/);
  await publish(page, { Topic: "closed" });
  await expect(publishing).toContainText("PUBACK 0x87 Not authorized");
  await publish(page, { Topic: "open/a", QoS: "2" });
  await expect(publishing).toContainText("PUBREC 0x10 No matching subscribers");
  await publish(page, { Topic: "open/#" });
  await expect(publishing).toContainText("cannot hold + or #");
  await subscribe(page, { Filter: "open/#" });
  await button(page, "Unsubscribe from open/#").click();
  await expect(subscribing).toContainText("UNSUBACK 0x00 Success");
  await server.api("POST", "/brokers/ada/clients/pump/kick");
  await expect(connection).toContainText("DISCONNECT 0x98 Administrative action");

  await connectWith(page, { Address: server.urls.mqtt }, "Settings");
  await expect(connection).toContainText("only use an address with ws:// or wss://");
  await connectWith(page, { Address: server.urls.wss }, "Settings");
  await expect(connection).toContainText("Cannot reach the server");
});

test("settings, options and properties go out, and come back in every view", async ({ page, server }) => {
  await signUp(page, await server.start(), "ada");
  const device = await server.device("ada", "watcher");
  await device.subscribeAsync("#", { qos: 2, rap: true });
  await tab(page, "Browser client");
  const will = { "Leave a will": true, Topic: "wills/pump", Payload: "gone" };
  await connectWith(page, {
    "Client id": "pump",
    "Keep Alive (s)": "77",
    "Receive Maximum": "9",
    "Session expiry (s)": "300",
    "Topic Alias Maximum": "3",
    ...will,
  });
  await page.getByText("Options", { exact: true }).click();
  await subscribe(page, {
    Filter: "data/#",
    QoS: "2",
    "Retain As Published": true,
    "Retain Handling": "2: do not send",
    Identifier: "42",
  });
  await expect(region(page, "Subscribe")).toContainText("Granted QoS 2");
  expect(await server.api("GET", "/brokers/ada/clients/pump")).toMatchObject({
    keep_alive: 77,
    receive_maximum: 9,
    session_expiry: 300,
    subscriptions: [{ qos: 2, no_local: false, retain_as_published: true, retain_handling: 2 }],
  });

  await page.getByText("Properties", { exact: true }).click();
  await button(region(page, "Publish"), "Add a property").click();
  const properties = {
    "Message expiry (s)": "600",
    "Content type": "application/json",
    "Response topic": "back",
    "Correlation data": "c1",
  };
  const payload = '{"id":12345678901234567890,"on":[]}';
  await publish(page, {
    Topic: "data/a/b",
    Payload: payload,
    QoS: "2",
    Retain: true,
    ...properties,
    "Topic alias": "1",
    "Mark the payload as UTF-8": true,
    "Name 1": "__proto__",
    "Value 1": "v",
  });
  await expect
    .poll(() => device.got)
    .toMatchObject([
      {
        topic: "data/a/b",
        qos: 2,
        retain: true,
        properties: {
          contentType: "application/json",
          responseTopic: "back",
          payloadFormatIndicator: true,
          correlationData: Buffer.from("c1"),
        },
      },
    ]);
  await messages(page).click();
  const message = page.getByRole("group", { name: "Message", exact: true });
  await expect(message).toContainText(
    /Expires in(10 min|9 min \d+ s).*Subscription identifiers42.*__proto__v/,
  );
  expect(await message.locator("pre").textContent()).toBe('{\n  "id": 12345678901234567890,\n  "on": []\n}');
  await fill(message, { Hex: true });
  await expect(message.locator("pre")).toContainText("000000  7b 22 69 64");
  await fill(message, { Text: true });
  await expect(message.locator("pre")).toHaveText(payload);

  await publish(page, {
    Topic: "",
    "Written as": "Hex",
    Payload: "ff 00",
    "Mark the payload as UTF-8": false,
  });
  await region(page, "Messages").getByRole("radio", { name: "Topics" }).check();
  await expect(page.getByRole("treeitem")).toHaveText(["data1 topic", "a1 topic", "bff 002"]);
  await button(page, "Disconnect with will").click();
  await expect.poll(() => device.got.at(-1).topic).toBe("wills/pump");
});

test("one connection answers another's request", async ({ page, server }) => {
  await signUp(page, await server.start(), "ada");
  await connect(page);
  await connectWith(page, { Name: "Asker" }, "New connection");
  await expect(region(page, "Connection")).toContainText("CONNACK 0x00");
  // The request's time limit must not depend on how fast this machine clicks.
  await page.evaluate(() => {
    const { setTimeout } = window;
    window.setTimeout = (work, delay) => (delay === 10_000 ? 0 : setTimeout(work, delay));
  });
  await publish(page, { Request: true, Topic: "pump/ask", Payload: "pressure?" }, "Send request");
  await button(page, "Browser").click();
  await messages(page).filter({ hasText: "pressure?" }).click();
  await button(page, "Reply").click();
  await publish(page, { Payload: "3 bar" });
  await button(page, "Asker").click();
  await expect(region(page, "Publish")).toContainText(/Response after.*3 bar/);
});

test("it takes a flood, keeps a bounded part of it, and can be used meanwhile", async ({ page, server }) => {
  await signInAsOperator(page, await server.start(""));
  await page.getByRole("link", { name: "default" }).click();
  await connect(page);
  const device = await server.device("default", "flood");
  for (let number = 0; number < 30_000; number++)
    device.publish(`flood/${number % 500}`, `number ${number}`, { qos: 1 });
  await expect(messages(page).first()).toBeVisible();
  await publish(page, { Topic: "meanwhile" });
  await expect(region(page, "Connection")).toContainText("30,001 received, 1 sent");
  expect(await messages(page).count()).toBeLessThan(50);
  await page.getByRole("listbox").press("End");
  await expect(page.getByRole("group", { name: "Message", exact: true })).toContainText(/number 2800[01]/);
});
