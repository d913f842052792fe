/** The browser client shows what the broker has confirmed, apart from what the user wants. */

import {
  button,
  connect,
  connectWith,
  dialog,
  expect,
  fill,
  group,
  messages,
  portalTest as test,
  publish,
  region,
  rules,
  signUp,
  subscribe,
  tab,
} from "./harness.js";

const PERSISTENT = { "Clean Start": false, "Session expiry (s)": "150" };
const filtersOf = async (server, id) =>
  (await server.api("GET", `/brokers/ada/clients/${id}`)).subscriptions.map(({ filter }) => filter).sort();
const listed = (page) => region(page, "Subscribe").getByRole("listitem");
const figure = async (scope, pattern) =>
  Number((await scope.textContent()).match(pattern)[1].replaceAll(",", ""));

test("a burst on the sandbox counts only what the server has read, names its rate, and stops", async ({
  page,
  server,
}) => {
  await server.start("", 'anonymous = "sandbox"');
  const published = async () => (await server.api("GET", "/brokers/sandbox")).messages_published;
  await page.goto(`${server.url}/sandbox`);
  await button(page, "Connect").click();
  await expect(region(page, "Subscribe")).toContainText("SUBACK");
  await publish(page, { Burst: true, Topic: "hello/burst", QoS: "0", Messages: "2000" }, "Send burst");
  const result = group(page, "Burst result");
  await expect(region(page, "Publish")).toContainText(/The rate limit is \d+/);
  await expect(result).toContainText("That is its rate limit");
  expect(await figure(result, /^([\d,]+) of/)).toBeLessThan(2000);
  await button(page, "Stop burst").click();
  await expect(result).toContainText(/ s, [\d,]+ not sent\./);
  const read = await figure(result, /^([\d,]+) of/);
  expect(read + (await figure(result, /([\d,]+) not sent/))).toBe(2000);
  await expect.poll(published).toBe(read);

  await publish(page, { Topic: "nobody/listens", QoS: "1" }, "Send burst");
  await expect(result).toContainText("matched no subscriber");
  await button(page, "Disconnect").click();
  await expect(result).toContainText(/unconfirmed when the connection ended, [\d,]+ not sent/);
  await expect(result).not.toContainText("refused");

  await button(page, "Connect").click();
  await publish(page, { One: true, QoS: "0", Payload: "x".repeat(300_000) });
  await expect(region(page, "Publish")).toContainText(/Not sent.*Maximum Packet Size is 256 KiB/);
  await expect(region(page, "Connection")).toContainText("CONNACK 0x00");
});

test("a request shows only its own response, and leaves no subscription", async ({ page, server }) => {
  await signUp(page, await server.start(), "ada");
  const service = await server.device("ada", "service");
  await service.subscribeAsync("ask", { qos: 1, nl: true });
  const answer = (index, text) => {
    const { responseTopic, correlationData } = service.got[index].properties;
    return service.publishAsync(responseTopic, text, { qos: 1, properties: { correlationData } });
  };
  const acl = rules("allow all ask", "allow all answers/#");
  const { username, password } = await server.api("POST", "/brokers/ada/credentials", { acl });
  await tab(page, "Browser client");
  await connectWith(page, { Username: username, Password: password, "Client id": "asker" });
  const form = region(page, "Publish");
  await page.getByText("Properties", { exact: true }).click();
  await fill(form, { "Correlation data": "left from a reply" });
  const ask = (responseTopic) =>
    publish(
      page,
      { Request: true, Topic: "ask", Payload: "question", "Response topic": responseTopic },
      "Send request",
    );

  await ask("");
  await expect(form).toContainText(/SUBACK 0x87.*The request was not sent/);
  await ask("answers/#");
  await expect(form).toContainText("A response topic cannot hold + or #");
  await ask("answers/1");
  await expect.poll(() => service.got.length).toBe(1);
  await ask("answers/1");
  await expect.poll(() => service.got.length).toBe(2);
  await answer(0, "late");
  await answer(1, "second");
  await expect(form).toContainText(/Response after.*second/);

  await ask("ask");
  await expect.poll(() => service.got.length).toBe(3);
  await answer(2, "on the same topic");
  await expect(form).toContainText(/Response after.*on the same topic/);
  await expect.poll(() => filtersOf(server, "asker")).toEqual([]);
  await expect(listed(page)).toHaveCount(0);
});

test("the list of subscriptions agrees with the broker's through every change of session", async ({
  page,
  server,
}) => {
  await signUp(page, await server.start(), "ada");
  await tab(page, "Browser client");
  await connectWith(page, { "Client id": "one ", ...PERSISTENT });
  await expect(page.getByLabel("Announced limits")).toContainText("Session expiry2 min 30 s");
  await page.getByText("Options", { exact: true }).click();
  for (const filter of ["a ", "b"]) await subscribe(page, { Filter: filter, "No Local": true });
  await expect(listed(page)).toHaveText([/a No Local.*SUBACK 0x01/, /b No Local.*SUBACK 0x01/]);

  await button(page, "Disconnect").click();
  await button(page, "Unsubscribe from b").click();
  await expect(listed(page)).toHaveText([/sent with the next Connect/, /keeps it in the session/]);
  await button(page, "Connect").click();
  await expect(listed(page)).toHaveText([/^a.*SUBACK 0x01/]);
  expect(await filtersOf(server, "one")).toEqual(["a"]);

  const earlier = await server.api("POST", "/brokers/ada/credentials", { yields_sessions: true });
  const two = await server.device("ada", "two", {
    ...earlier,
    clean: false,
    properties: { sessionExpiryInterval: 99 },
  });
  await two.subscribeAsync("other");
  await two.endAsync();
  await connectWith(page, { "Client id": "two" }, "Settings");
  await expect(region(page, "Subscribe")).toContainText("may also have subscriptions from earlier");
  await expect.poll(() => filtersOf(server, "two")).toEqual(["a", "other"]);

  await connectWith(page, { Version: "MQTT 3.1.1", "Clean Session": true }, "Settings");
  await expect(listed(page)).toHaveText([/^a SUBACK 0x01/]);
  expect((await server.api("GET", "/brokers/ada/clients/two")).subscriptions).toMatchObject([
    { filter: "a", no_local: false },
  ]);
  await button(page, "Disconnect").click();
  await expect(listed(page)).toHaveText([/^a It is sent with the next Connect/]);
});

test("a persistent session shows a QoS 2 message once, survives a reload, and yields to the real device", async ({
  page,
  server,
}) => {
  await signUp(page, await server.start(), "ada");
  const post = (payload) =>
    server.api("POST", "/brokers/ada/publish", { topic: "pump/run", payload, qos: 2 });
  await tab(page, "Browser client");
  await connectWith(page, { Name: "W".repeat(300), "Client id": "pump", ...PERSISTENT });
  expect(await page.evaluate(() => document.documentElement.scrollWidth - innerWidth)).toBeLessThanOrEqual(0);
  await subscribe(page, { Filter: "pump/#", QoS: "2", Acknowledge: "Never" });
  await expect(listed(page)).toContainText("SUBACK 0x02");
  await post("first");
  await expect(messages(page)).toHaveCount(1);
  await button(page, "Disconnect").click();
  await fill(page, { Acknowledge: "At once" });
  await button(page, "Connect").click();
  await post("second");
  await expect(messages(page)).toHaveText([/second/, /first/]);
  await expect.poll(async () => (await server.api("GET", "/brokers/ada/clients/pump")).in_flight).toBe(0);

  await page.reload();
  await expect.poll(async () => (await server.api("GET", "/brokers/ada")).connections).toBe(0);
  await post("while away");
  await button(page, "Connect").click();
  await expect(page.getByLabel("Announced limits")).toContainText("Sessionresumed");
  await expect(messages(page)).toHaveText([/while away/]);
  await expect(listed(page)).toHaveText([/pump\/#.*SUBACK 0x02/]);

  await subscribe(page, { Filter: "brief" });
  await expect.poll(() => filtersOf(server, "pump")).toContain("brief");
  await button(page, "Disconnect").click();
  await listed(page).filter({ hasText: "brief" }).getByRole("button").last().click();
  await page.reload();
  await button(page, "Connect").click();
  await expect.poll(() => filtersOf(server, "pump")).toEqual(["pump/#"]);

  const device = await server.device("ada", "pump", {
    clean: false,
    properties: { sessionExpiryInterval: 99 },
  });
  await expect(region(page, "Connection")).toContainText("Session taken over");
  await button(page, "Connect").click();
  await expect(region(page, "Connection")).toContainText("CONNACK 0x87");
  expect(device.connected).toBe(true);
});

test("user properties keep their order and their empty values, in a will too", async ({ page, server }) => {
  await signUp(page, await server.start(), "ada");
  await connect(page);
  const pairs = [
    ["b", ""],
    ["2", "two"],
    ["b", "again"],
    ["1", "x".repeat(200)],
  ];
  const addAll = async (scope) => {
    for (const [index, [name, value]] of pairs.entries()) {
      await button(scope, "Add a property").click();
      await fill(scope, { [`Name ${index + 1}`]: name, [`Value ${index + 1}`]: value });
    }
  };
  await button(page, "New connection").click();
  await button(dialog(page), "Add a property").click();
  await fill(dialog(page), {
    "Name 1": "of",
    "Value 1": "the connection",
    "Leave a will": true,
    Topic: "will",
  });
  await addAll(group(page, "Will"));
  await button(dialog(page), "Connect").click();
  await page.getByText("Properties", { exact: true }).click();
  await addAll(region(page, "Publish"));
  await publish(page, { Topic: "published" });
  await expect(region(page, "Publish")).toContainText("PUBACK 0x00");
  await button(page, "Disconnect with will").click();
  await server.api("POST", "/brokers/ada/publish", { topic: "posted", user_properties: pairs });

  await button(page, "Browser").click();
  await expect(messages(page)).toHaveCount(3);
  for (const topic of ["published", "will", "posted"]) {
    await messages(page).filter({ hasText: topic }).click();
    await expect(group(page, "Message").getByLabel("User properties").locator("dt, dd")).toHaveText(
      pairs.flat(),
    );
  }
});

test("another address never drops the login or joins the sandbox unannounced", async ({ page, server }) => {
  await signUp(page, await server.start(undefined, 'anonymous = "sandbox"'), "ada");
  await connect(page);
  await publish(page, { Topic: "private" });
  await expect(messages(page)).toHaveCount(1);
  const address = `${server.url.replace("http://127.0.0.1", "ws://localhost")}/mqtt`;
  await button(page, "Settings").click();
  await fill(dialog(page), { Address: address });
  await button(dialog(page), "Connect").click();
  await expect(dialog(page).getByRole("alert")).toContainText("The portal sends its login only to");
  expect((await server.api("GET", "/brokers/sandbox")).connections).toBe(0);

  await fill(dialog(page), { "Connect without a login": true });
  await button(dialog(page), "Connect").click();
  await expect(region(page, "Connection")).toContainText(
    /may not lead to the broker ada.*anyone can read it/,
  );
  await expect(messages(page)).toHaveCount(0);

  await server.api("POST", "/brokers/default/credentials", { username: "bob", password: "se:cr%et" });
  await connectWith(
    page,
    { Address: `${server.url.replace("http://", "ws://bob:se:cr%et@")}/mqtt` },
    "Settings",
  );
  await expect(region(page, "Connection")).toContainText(/selects the broker default.*CONNACK 0x00/);
  await expect(page.locator("main")).not.toContainText("cr%et");
  await page.reload();
  await button(page, "Connect").click();
  await expect(dialog(page)).toContainText("Type it again");
});

test("a topic's number is plotted live, and its last two payloads are compared", async ({ page, server }) => {
  await signUp(page, await server.start(), "ada");
  await connect(page);
  const post = (topic, payload) => server.api("POST", "/brokers/ada/publish", { topic, payload });
  const reading = (celsius) => JSON.stringify({ place: "north", air: { humidity: 64, celsius } });
  for (const payload of [reading(-2.5), "offline", reading(3), reading(4)]) await post("sensor", payload);
  await expect(messages(page)).toHaveCount(4);
  await messages(page).first().click();
  await fill(group(page, "Message"), { "Last change": true });
  await expect(page.locator("del")).toHaveText('- "celsius": 3');
  await expect(page.locator("ins")).toHaveText('+ "celsius": 4');
  await post("sensor", reading(4));
  await expect(group(page, "Message")).toContainText("No difference");

  await page.getByRole("radio", { name: "Plot" }).check();
  const plot = page.getByRole("figure", { name: "Plot" });
  await fill(plot, { Field: "air.celsius" });
  await expect(plot).toContainText("4 values, and 1 message without one");
  await post("sensor", reading(21.5));
  await expect(plot.locator(".levels small")).toHaveText(["21.5", "-2.5"]);
  expect((await plot.locator(".line").getAttribute("d")).split("L")).toHaveLength(5);

  await post("plain", " 1e3\n");
  await messages(page).filter({ hasText: "plain" }).click();
  await expect(plot).toContainText("Now 1,000. 1 value");
});
