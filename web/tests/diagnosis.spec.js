/** Explain, findings, groups and traces say what the engine does, and views stay current. */

import { once } from "node:events";
import {
  button,
  dialog,
  expect,
  fill,
  group,
  portalTest as test,
  region,
  rules,
  signUp,
  tab,
} from "./harness.js";

const PERSISTENT = { clean: false, properties: { sessionExpiryInterval: 150, receiveMaximum: 2 } };

async function explain(page, question) {
  await fill(page, question);
  await button(page, "Explain").click();
}

test("Explain knows a publisher that has gone, a full group and a full queue, and keeps its question", async ({
  page,
  server,
}) => {
  await signUp(
    page,
    await server.start(
      '[accounts]\nsign_up = true\nplans = ["small"]\n[plans.small]\nmax_queued_messages = 5',
    ),
    "ada",
  );
  const post = (topic) => server.api("POST", "/brokers/ada/publish", { topic, qos: 1 });
  const worker = await server.device("ada", "worker", PERSISTENT);
  await worker.subscribeAsync("$share/g/jobs", { qos: 1 });
  const login = await server.api("POST", "/brokers/ada/credentials", { acl: rules("allow all other") });
  await (await server.device("ada", "denied", login)).endAsync();
  const row = page.getByRole("row", { name: "$share/g/jobs" });

  await tab(page, "Explain");
  await explain(page, { Topic: "jobs", QoS: "2" });
  await expect(row.getByRole("cell")).toContainText(["$share/g/jobs", "Sent", "1"]);
  await explain(page, { "From client id": "denied" });
  await expect(region(page, "Nobody would get it")).toContainText(
    /as it last did.*access rules do not allow/,
  );
  await expect(row).toContainText("Publish refused");
  await explain(page, { "From client id": "deneid" });
  await expect(page.getByRole("alert")).toContainText('remembers no login by "deneid"');
  await page.goBack();
  await page.reload();
  await expect(page.getByLabel("From client id")).toHaveValue("denied");
  await expect(row).toContainText("Publish refused");

  await explain(page, { "From client id": "" });
  worker.stream.pause();
  for (let number = 0; number < 3; number++) await post("jobs");
  await expect(row).toContainText(/Queued.*has room in its window.*behind 1/);
  for (let number = 0; number < 4; number++) await post("jobs");
  await expect(region(page, "Nobody would get it")).toContainText("max_queued_messages");
  await expect(page.locator("main .badge.good")).toHaveCount(0);
});

test("a slow group member's page and trace show what waits in its group, and absent members are named", async ({
  page,
  server,
}) => {
  await signUp(page, await server.start(), "ada");
  const members = {};
  for (const name of ["slow", "left", "offline"]) {
    members[name] = await server.device("ada", name, PERSISTENT);
    await members[name].subscribeAsync("$share/g/jobs", { qos: 1 });
  }
  await members.left.unsubscribeAsync("$share/g/jobs");
  await members.offline.endAsync();
  members.slow.stream.pause();
  await page.goto(`${server.url}/brokers/ada/trace?client=slow`);
  await expect(page.getByRole("status").filter({ hasText: "Live" })).toBeVisible();
  const source = await server.device("ada", "source");
  for (let number = 0; number < 122; number++) await source.publishAsync("jobs", "job", { qos: 1 });
  await expect(page.getByRole("option").first()).toContainText(/queued.*\$share\/g\/jobs.*behind 119/);
  await page.getByRole("listbox").press("End");
  await expect(page.getByText("Paused")).toBeVisible();

  await page.goto(`${server.url}/brokers/ada/clients/one?id=slow`);
  await expect(page.getByLabel("Findings")).toContainText(
    /Window full.*Group backlog120 messages are waiting/,
  );
  await expect(group(page, "Queue")).toContainText("120 waiting");
  await tab(page, "Shared groups");
  const shown = page.getByLabel("Members", { exact: true }).getByRole("listitem");
  await expect(shown).toHaveText([/^slow 100%/, /^left No longer a member/, /^offline Offline/]);
  await server.restart();
  await expect(shown).toHaveCount(2);
  await expect(shown.filter({ hasText: /^(slow|offline) Offline/ })).toHaveCount(2);
});

test("a client's page gives the real cause in words, without codes or backticks", async ({
  page,
  server,
}) => {
  await signUp(page, await server.start(), "ada");
  const login = await server.api("POST", "/brokers/ada/credentials", { acl: rules("allow all a") });
  const properties = { sessionExpiryInterval: 150, maximumPacketSize: 200 };
  const device = await server.device("ada", "pump", { ...login, clean: false, properties });
  await device.subscribeAsync("a", { qos: 1 });
  await device.subscribeAsync("`b`").catch(() => {});
  const post = (payload, qos) => server.api("POST", "/brokers/ada/publish", { topic: "a", payload, qos });
  await post("x".repeat(500), 1);
  await Promise.all([once(device, "message"), post("lowered", 2)]);
  await device.endAsync();
  await post("waiting", 1);

  await page.goto(`${server.url}/brokers/ada/clients/one?id=pump`);
  await button(page, "End session").click();
  await button(dialog(page), "End session").click();
  const main = page.locator("main");
  await expect(main).toContainText("still waiting when an operator ended its session");
  for (const text of [
    "QoS downgraded",
    "session expiry 2 min 30 s",
    '"`b`"',
    "with weirmq credential update or weirmq role set,",
  ])
    await expect(main).toContainText(text);
  await expect(main).not.toContainText(/Connect without Clean Start|too_large|session_ended/);
});

test("retained messages stay current, and are deleted by branch or filter after a count", async ({
  page,
  server,
}) => {
  await signUp(page, await server.start(), "ada");
  const keep = (topic) => server.api("POST", "/brokers/ada/publish", { topic, payload: "on", retain: true });
  const left = async () => (await server.api("GET", "/brokers/ada/retained")).items.map(({ topic }) => topic);
  await tab(page, "Retained");
  await expect(page.getByText("No retained messages")).toBeVisible();
  for (const topic of ["home/a/state", "home/a/set", "home/b/state", "homely", "old/1", "old/2"])
    await keep(topic);
  await expect(page.getByText("6 messages")).toBeVisible();

  await page.getByRole("treeitem", { name: "old" }).click();
  await button(page, "Delete branch").click();
  await expect(dialog(page)).toContainText(/Delete 2 retained messages\?.*old\/#/);
  await keep("old/3");
  await button(dialog(page), "Delete branch").click();
  await expect(dialog(page).getByRole("alert")).toContainText("nothing was done");
  await button(dialog(page), "Cancel").click();
  await expect(group(page, "Branch")).toContainText("3 messages");
  await button(page, "Delete branch").click();
  await button(dialog(page), "Delete branch").click();
  await expect(page.getByRole("treeitem", { name: "old" })).toBeHidden();

  await page.getByRole("searchbox").fill("home/+/state ");
  await expect(page.getByText("2 of 4 messages")).toBeVisible();
  await page.reload();
  await button(page, "Delete matches").click();
  await button(dialog(page), "Delete matches").click();
  await expect(page.getByText("Nothing matches")).toBeVisible();
  expect(await left()).toEqual(["home/a/set", "homely"]);
});

test("a list keeps its search and page in the URL, and leaves a page that has emptied", async ({
  page,
  server,
}) => {
  await signUp(page, await server.start(), "ada");
  for (let number = 100; number < 150; number++) await server.device("ada", `pump-${number}`);
  await button(page, "Next page").click();
  await page.reload();
  await expect(page.getByRole("row")).toHaveCount(2);
  await button(page, "Revoke").click();
  await button(dialog(page), "Revoke").click();
  await expect(page.getByRole("row")).toHaveCount(51);

  await tab(page, "Clients");
  await page.getByRole("searchbox").fill("pump-12");
  await fill(page, { "Longest queue": true });
  await expect(page.getByRole("row")).toHaveCount(11);
  await page.getByRole("link", { name: "pump-123" }).click();
  await page.goBack();
  await expect(page.getByRole("searchbox")).toHaveValue("pump-12");
  await expect(page.getByLabel("Longest queue")).toBeChecked();
  await expect(page.getByRole("row")).toHaveCount(11);
});
