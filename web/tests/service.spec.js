/** A public service: mail, single sign-on, teams and records. */

import { once } from "node:events";
import { readFileSync, readdirSync, rmSync } from "node:fs";
import { createServer } from "node:net";
import { join } from "node:path";
import {
  PASSWORD,
  ROOT,
  button,
  copy,
  dialog,
  expect,
  fill,
  portalTest as test,
  region,
  signUp,
  tab,
} from "./harness.js";

const PYTHON = join(ROOT, "target/venv/bin/python");

async function freePort() {
  const probe = createServer().listen(0, "127.0.0.1");
  await once(probe, "listening");
  const { port } = probe.address();
  await once(probe.close(), "close");
  return port;
}

/** Waits for a message in the SMTP server's folder, and returns its link. */
async function mailedLink(server) {
  const folder = join(server.folder, "mail/new");
  await expect.poll(() => readdirSync(folder)).toHaveLength(1);
  const file = join(folder, readdirSync(folder)[0]);
  const text = readFileSync(file, "utf8").replace(/=\r?\n/g, "");
  rmSync(file);
  return text.match(/http\S+#\w+/)[0];
}

test("a user confirms an address, and resets a forgotten password by mail", async ({ page, server }) => {
  const port = await freePort();
  const smtp = server.spawn(
    PYTHON,
    `-m aiosmtpd -n -d -l 127.0.0.1:${port} -c aiosmtpd.handlers.Mailbox mail`.split(" "),
  );
  await expect.poll(() => smtp.output).toContain("listening");
  const mail = `[mail]\nhost = "127.0.0.1"\nport = ${port}\nsecurity = "none"\nfrom = "mqtt@example.com"`;
  await server.start(`[accounts]\nsign_up = true\ncontact = "ops@example.com"\n${mail}`);

  await page.goto(`${server.url}/sign-up`);
  await fill(page, { Name: "ada", "E-mail address": "ada@example.com", Password: PASSWORD });
  await button(page, "Create account").click();
  await tab(page, "Brokers");
  await expect(page.getByText("Confirm your address with the link")).toBeVisible();
  await page.goto(await mailedLink(server));
  await button(page, "Confirm address").click();
  await expect(page.getByText("ada@example.com is now the address of the account ada")).toBeVisible();

  await button(page, "Sign out").click();
  await expect(page.getByRole("link", { name: "ops@example.com" })).toHaveAttribute(
    "href",
    "mailto:ops@example.com",
  );
  await expect(page.getByText("weirmq account")).toBeHidden();
  await page.getByRole("link", { name: "Forgotten your password?" }).click();
  await fill(page, { "Name or e-mail address": "ada@example.com" });
  await button(page, "Send link").click();
  await page.goto(await mailedLink(server));
  await fill(page, { "New password": "another good one" });
  expect(page.url()).not.toContain("#");
  await button(page, "Set password").click();
  await button(page, "Sign out").click();
  await fill(page, { Name: "ada", Password: "another good one" });
  await button(page, "Sign in").click();
  await expect(page.getByRole("heading", { name: "Brokers" })).toBeVisible();
});

test("a user signs in at a real OpenID provider on another site, and another connects it", async ({
  page,
  server,
}) => {
  const port = await freePort();
  const oidc = `issuer = "http://localhost:${port}"\nclient_id = "weirmq"\nclient_secret = "a secret: with + and %"`;
  await server.start(`[accounts]\nsign_up = true\n[oidc]\n${oidc}\nname = "Example ID"`);
  const provider = server.spawn("node", [
    join(ROOT, "tests/oidc/sign-in-provider.js"),
    port,
    `${server.url}/sso`,
  ]);
  await expect.poll(() => provider.output).toContain("listening");
  const signInAs = async (Login) => {
    await fill(page, { Login });
    await button(page, "Sign in at the provider").click();
  };

  await page.goto(server.url);
  await button(page, "Continue with Example ID").click();
  await button(page, "Refuse").click();
  await expect(page.getByRole("alert")).toContainText("access_denied");
  await page.getByRole("link", { name: "Go back" }).click();
  await button(page, "Continue with Example ID").click();
  await signInAs("ada");
  await expect(region(page, "Send a first message")).toBeVisible();
  await expect(page.getByRole("link", { name: "Account: ada" })).toBeVisible();

  await page.context().clearCookies();
  await signUp(page, server, "bob");
  await page.getByRole("link", { name: "Account: bob" }).click();
  await fill(region(page, "Single sign-on"), { "Current password": PASSWORD });
  await button(page, "Connect Example ID").click();
  await signInAs("robert");
  await expect(region(page, "Single sign-on")).toContainText("You can sign in with Example ID");
  await button(page, "Sign out").click();
  await button(page, "Continue with Example ID").click();
  await expect(page.getByRole("link", { name: "Account: bob" })).toBeVisible();
});

test("an invited viewer is offered no change, and the owner sees it all in the records", async ({
  page,
  browser,
  server,
}) => {
  await signUp(page, await server.start(), "ada");
  await tab(page, "Members");
  await button(page, "Invite").click();
  await button(page, "Create link").click();
  const link = await copy(page, "the link");
  await page.keyboard.press("Escape");

  const guest = await browser.newPage();
  await guest.goto(link);
  await expect(guest.getByRole("heading", { name: "Join ada" })).toBeVisible();
  await fill(guest, { Name: "bob", Password: PASSWORD });
  await button(guest, "Create account").click();
  await expect(guest.getByText("You can only view it")).toBeVisible();
  await expect(guest.getByRole("link", { name: "Browser client" })).toBeHidden();
  for (const [name, heading] of [
    ["Connect", "All credentials"],
    ["Access", "Roles"],
    ["Members", "Members"],
    ["Settings", "Plan"],
  ]) {
    await tab(guest, name);
    await expect(region(guest, heading)).toBeVisible();
    await expect(
      guest.getByRole("button", { name: /New|Edit|Revoke|Delete|Invite|Remove|Make|Generate/ }),
    ).toHaveCount(0);
  }

  await button(page, "Make admin").click();
  await button(dialog(page), "Make admin").click();
  await expect(guest.getByText("You can only view it")).toBeHidden();
  await tab(page, "Settings");
  await fill(page, { "New owner": "bob" });
  await button(page, "Change owner").click();
  await button(dialog(page), "Change owner").click();
  await expect(page.getByText("who can accept under Settings")).toBeVisible();
  await button(guest, "Become its owner").click();
  await button(dialog(guest), "Become its owner").click();
  await expect(page.getByText("owned by bob")).toBeVisible();
  await tab(page, "Audit log");
  await expect(
    page.getByRole("row", { name: /bob.*127.0.0.1.*joined the broker ada with the role viewer/ }),
  ).toBeVisible();

  await tab(guest, "Usage");
  await expect(guest.getByRole("row", { name: /ada.*bob.*serverless/ })).toBeVisible();
  const download = guest.waitForEvent("download");
  await guest.getByRole("link", { name: "Download CSV" }).click();
  expect(readFileSync(await (await download).path(), "utf8")).toContain(",ada,bob,serverless,");

  await guest.goto(`${server.url}/brokers/ada/members`);
  await button(guest, "Remove").click();
  await button(dialog(guest), "Remove").click();
  await expect(page.getByText("You have no broker of this name")).toBeVisible();
});
