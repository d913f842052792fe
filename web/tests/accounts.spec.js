/** Signing in, and keeping accounts apart. */

import { createServer } from "node:http";
import { once } from "node:events";
import {
  BINARY,
  PASSWORD,
  button,
  connect,
  expect,
  fill,
  portalTest as test,
  region,
  signInAsOperator,
  signUp,
  tab,
} from "./harness.js";

test("the operator's link works once, and after it the password, by keyboard alone", async ({
  page,
  server,
}) => {
  await signInAsOperator(page, await server.start(""));
  expect(await page.context().cookies()).toMatchObject([{ httpOnly: true, sameSite: "Strict" }]);
  await button(page, "Sign out").click();
  await expect(page.getByRole("heading", { name: "Sign in" })).toBeVisible();
  await expect(page.getByText("Create an account")).toBeHidden();
  await page.goto(server.link);
  await expect(page.getByRole("alert")).toContainText("This link has been used");

  await page.goto(`${server.url}/brokers/default/clients`);
  await expect(page.getByLabel("Name")).toBeFocused();
  await page.keyboard.type(" Operator");
  await page.keyboard.press("Tab");
  await page.keyboard.type(`${PASSWORD}\n`);
  await expect(page.getByText("No clients yet")).toBeVisible();

  await page.goto((await server.run(BINARY, ["account", "login-link"])).match(/http\S+/)[0]);
  await fill(page, { "New password": "a forgotten one is replaced" });
  await button(page, "Set password").click();
  await expect(page.getByText("Your password is set")).toBeVisible();
});

test("one account cannot reach another's broker by any route", async ({ page, browser, server }) => {
  await signUp(await browser.newPage(), await server.start(), "ada");
  const device = await server.device("ada", "x");
  await device.subscribeAsync("$share/g/x");
  await device.publishAsync("secret", "ada's", { qos: 1, retain: true });
  await server.api("POST", "/brokers/ada/credentials", { username: "x" });
  await signUp(page, server, "eve");

  await tab(page, "Brokers");
  await expect(page.getByRole("row")).toHaveText([/Name/, /eve/]);
  for (const path of ["", "/connect", "/console", "/clients/one?id=x", "/retained", "/trace", "/settings"]) {
    await page.goto(`${server.url}/brokers/ada${path}`);
    await expect(page.getByText("You have no broker of this name")).toBeVisible();
  }
  await page.goto(`${server.url}/accounts`);
  await expect(page.getByText("There is no such page")).toBeVisible();

  await page.goto(`${server.url}/account`);
  await button(page, "New token").click();
  await fill(page.getByRole("dialog"), { Name: "everything" });
  await button(page, "Create token").click();
  const token = await page.getByText(/^wmq_/).textContent();
  const answers = await page.evaluate(async (token) => {
    const { paths } = await (await fetch("/api/v1/openapi.json")).json();
    const found = [];
    for (const [path, item] of Object.entries(paths).filter(([path]) => path.includes("{broker}"))) {
      for (const method of Object.keys(item)) {
        for (const headers of [{ "x-weirmq-portal": "1" }, { authorization: `Bearer ${token}` }]) {
          const ask = async (broker) => {
            const url = path
              .replace("{broker}", broker)
              .replace("{group}", "%24share%2Fg%2Fx")
              .replace(/{\w+}/, "x");
            const body = method === "get" ? undefined : "{}";
            const answer = await fetch(`${url}?filter=%23&topic=x`, {
              method: method.toUpperCase(),
              headers,
              body,
            });
            return `${answer.status} ${(await answer.json()).detail}`;
          };
          found.push(await ask("ada"), await ask("%61da"), await ask("default"), await ask("nobody"));
        }
      }
    }
    return found;
  }, token);
  expect(answers.length).toBeGreaterThan(200);
  expect([...new Set(answers)]).toEqual(["404 there is no such broker"]);

  await page.goto(`${server.url}/brokers/eve`);
  await connect(page);
  await device.publishAsync("secret", "still ada's", { qos: 1 });
  await server.api("POST", "/brokers/eve/publish", { topic: "own", payload: "eve's" });
  await expect(region(page, "Messages").getByRole("option")).toHaveText([/eve's/]);
  expect(await server.api("GET", "/brokers/ada")).toMatchObject({ connections: 1, retained_messages: 1 });
});

test("a page on another port of the same host cannot use the cookie", async ({ page, server }) => {
  await signUp(page, await server.start(), "ada");
  const form = `<form method="post" enctype="text/plain" action="${server.url}/api/v1/brokers/ada/credentials"><button>Go</button></form>`;
  const other = createServer((_, answer) => answer.setHeader("content-type", "text/html").end(form)).listen(
    0,
    "127.0.0.1",
  );
  await once(other, "listening");
  await page.goto(`http://127.0.0.1:${other.address().port}`);
  const [answer] = await Promise.all([page.waitForResponse(/credentials/), button(page, "Go").click()]);
  other.close();
  expect([answer.status(), (await answer.request().allHeaders()).cookie]).toEqual([
    403,
    expect.stringContaining("weirmq="),
  ]);
  expect((await server.api("GET", "/brokers/ada/credentials")).items).toHaveLength(1);
});

test("the operator changes a plan, suspends an account and resets its password", async ({
  page,
  browser,
  server,
}) => {
  const ada = await browser.newPage();
  await signUp(ada, await server.start(), "ada");
  const device = await server.device("ada", "pump");
  await signInAsOperator(page, server);
  await page.getByRole("link", { name: "ada" }).click();
  await tab(page, "Settings");
  await page.getByRole("combobox").selectOption({ label: "unlimited" });
  await button(page, "Change plan").click();
  await expect(ada.getByText("unlimited", { exact: true })).toBeVisible();

  const manage = async (verb) => {
    await button(page, "Manage").click();
    await button(page, verb).click();
  };
  await tab(page, "Accounts");
  await manage("Suspend");
  await button(page.getByRole("dialog", { name: "Suspend ada?" }), "Suspend").click();
  await expect.poll(() => device.connected).toBe(false);
  await expect(ada.getByRole("heading", { name: "Sign in" })).toBeVisible();
  await fill(ada, { Name: "ada", Password: PASSWORD });
  await button(ada, "Sign in").click();
  await expect(ada.getByRole("alert")).toContainText("This account is suspended");

  await expect(page.getByRole("row", { name: "ada" })).toContainText("Suspended");
  await manage("Resume");
  await expect(page.getByRole("row", { name: "ada" })).toContainText("Active");
  await manage("Reset password");
  await button(page.getByRole("dialog", { name: "Reset the password" }), "Reset password").click();
  await ada.goto(await page.getByText(/\/login#/).textContent());
  await expect(ada.getByRole("heading", { name: "Choose a password" })).toBeVisible();
});

test("a user needs the invite code, changes their password and deletes their account", async ({
  page,
  server,
}) => {
  await server.start('[accounts]\nsign_up = true\ninvite_code = "open sesame"\nmax_brokers = 1');
  await page.goto(server.url);
  await page.getByText("Create an account").click();
  await fill(page, { Name: "Ada.L@example.com", Password: PASSWORD, "Invite code": "open barley" });
  await button(page, "Create account").click();
  await expect(page.getByRole("alert")).toHaveText("The invite code is wrong.");
  await fill(page, { "Invite code": "open sesame " });
  await button(page, "Create account").click();
  await expect(page.getByRole("heading", { name: "ada-l" })).toBeVisible();

  await tab(page, "Brokers");
  await button(page, "New broker").click();
  await fill(page, { Name: "second" });
  await button(page, "Create broker").click();
  await expect(page.getByRole("alert")).toContainText("limited to 1");
  await page.keyboard.press("Escape");
  await expect(button(page, "New broker")).toBeFocused();

  await page.getByRole("link", { name: "Account:" }).click();
  await fill(page, { "Current password": PASSWORD, "New password": "another long one" });
  await button(page, "Set password").click();
  await expect(page.getByText("Your password is set")).toBeVisible();
  const dialog = page.getByRole("dialog");
  await button(page, "Delete account").click();
  await fill(dialog, { "Current password": PASSWORD });
  await button(dialog, "Delete account").click();
  await expect(dialog.getByRole("alert")).toHaveText("The current password is wrong.");
  await fill(dialog, { "Current password": "another long one" });
  await button(dialog, "Delete account").click();
  await expect(page.getByRole("heading", { name: "Sign in" })).toBeVisible();
  expect((await server.api("GET", "/brokers")).items).toMatchObject([{ name: "default" }]);
});
