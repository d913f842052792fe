/** A view that is out of date overwrites and deletes nothing. */

import {
  BINARY,
  PASSWORD,
  button,
  connect,
  dialog,
  expect,
  fill,
  holdReads,
  portalTest as test,
  region,
  rules,
  signInAsOperator,
  signUp,
  tab,
} from "./harness.js";

test("two windows on one account edit one credential, and neither loses the other's change", async ({
  page,
  server,
}) => {
  await signUp(page, await server.start(), "ada");
  const path = "/brokers/ada/credentials/pump@ada";
  await server.api("POST", "/brokers/ada/credentials", { username: "pump" });
  const other = await page.context().newPage();
  await other.goto(page.url());
  const edit = (window) => button(window.getByRole("row", { name: "pump@ada" }), "Edit").click();
  await edit(page);
  await edit(other);
  await fill(dialog(other), {
    "Only this client id": " pump-1 ",
    "Limit it with access rules": true,
    Filter: "pumps/# ",
  });
  await button(other, "Save").click();
  await expect(dialog(other)).toBeHidden();

  await fill(dialog(page), { Expires: "In a day" });
  await button(page, "Save").click();
  await expect(dialog(page).getByRole("alert")).toContainText(
    "This credential has changed since you read it",
  );
  const changed = { client_id: "pump-1", pinned: true, acl: rules("allow all pumps/#") };
  expect(await server.api("GET", path)).toMatchObject({ ...changed, expires_at: null });
  await expect(dialog(page).getByLabel("Filter")).toHaveValue("pumps/#");

  await fill(dialog(page), { "Limit it with access rules": false });
  await fill(dialog(page), { "Limit it with access rules": true });
  const [request] = await Promise.all([
    page.waitForRequest((one) => one.method() === "PATCH"),
    button(page, "Save").click(),
  ]);
  expect(request.postDataJSON()).toEqual({ expires_in: 86_400 });
  await expect(dialog(page)).toBeHidden();
  expect(await server.api("GET", path)).toMatchObject({ ...changed, expires_at: expect.any(String) });

  // Another credential takes the name while the question is open.
  await button(page.getByRole("row", { name: "pump@ada" }), "Revoke").click();
  await server.api("DELETE", path);
  await server.api("POST", "/brokers/ada/credentials", { username: "pump" });
  await button(dialog(page), "Revoke").click();
  await expect(dialog(page).getByRole("alert")).toContainText("nothing was done");
  expect(await server.api("GET", path)).toMatchObject({ acl: null });
});

test("a window does not act for the account that another window has signed in to", async ({
  page,
  server,
}) => {
  await signUp(page, await server.start(), "bob");
  await server.api("POST", "/accounts", { name: "dave" });
  await page.getByRole("link", { name: "Account:" }).click();
  await button(page, "Delete account").click();
  await fill(dialog(page), { "Current password": PASSWORD });
  const release = await holdReads(page, "**/api/v1/sign-in");
  const other = await page.context().newPage();
  await other.goto((await server.api("POST", "/accounts/dave/login-link")).url);
  await expect(other.getByRole("heading", { name: "Choose a password" })).toBeVisible();

  await button(dialog(page), "Delete account").click();
  await expect(dialog(page).getByRole("alert")).toContainText("Another window has signed in as dave");
  release();
  await expect(page.getByText("so this one shows that account now")).toBeVisible();
  expect((await server.api("GET", "/accounts")).items.map(({ name }) => name)).toEqual([
    "bob",
    "dave",
    "operator",
  ]);
});

test("a broker's own suspension is shown apart from its owner's, and its owner cannot shed it", async ({
  page,
  browser,
  server,
}) => {
  const ada = await browser.newPage();
  await signUp(ada, await server.start(), "ada");
  await server.api("PATCH", "/brokers/ada", { suspended: true });
  await ada.getByRole("link", { name: "Account:" }).click();
  await button(ada, "Delete account").click();
  await fill(dialog(ada), { "Current password": PASSWORD });
  await button(dialog(ada), "Delete account").click();
  await expect(dialog(ada).getByRole("alert")).toContainText("whose broker ada is suspended");

  await server.api("PATCH", "/accounts/ada", { suspended: true });
  await signInAsOperator(page, server);
  await page.goto(`${server.url}/brokers/ada/settings`);
  const card = region(page, "Suspension");
  await expect(card).toContainText(/itself is suspended.*Its owner ada is suspended/);
  await button(card, "Resume").click();
  await expect(card).toContainText(/itself is not suspended.*Its owner ada is suspended/);
  await expect(button(card, "Resume")).toBeHidden();

  await button(page, "Delete broker").click();
  await server.api("PATCH", "/brokers/ada", { plan: "unlimited" });
  await fill(dialog(page), { "Type ada to confirm": "ada" });
  await button(dialog(page), "Delete broker").click();
  await expect(dialog(page).getByRole("alert")).toContainText("This broker has changed");
});

test("a double click makes one token, one credential and one connection", async ({ page, server }) => {
  await signUp(page, await server.start(), "ada");
  const credentials = async () => (await server.api("GET", "/brokers/ada/credentials")).items.length;
  await button(page, "New credential").click();
  await button(page, "Create credential").dblclick();
  await expect(page.getByRole("row")).toHaveCount(3);
  await tab(page, "Browser client");
  await button(page, "Connect").dblclick();
  await expect(region(page, "Subscribe")).toContainText("SUBACK");
  await expect(button(page, "Browser")).toHaveCount(1);
  await expect(button(page, "Disconnect")).toBeFocused();
  expect([await credentials(), (await server.api("GET", "/brokers/ada")).connections]).toEqual([3, 1]);

  await page.getByRole("link", { name: "Account:" }).click();
  await button(page, "New token").click();
  await fill(dialog(page), { Name: "   " });
  await button(page, "Create token").click();
  await expect(dialog(page).locator("input:invalid")).toHaveCount(1);
  await fill(dialog(page), { Name: "once" });
  // Two submissions before the page can draw again.
  await dialog(page)
    .locator("form")
    .evaluate((form) => [1, 2].forEach(() => form.requestSubmit()));
  await expect(page.getByText(/^wmq_/)).toBeVisible();
  await page.reload();
  await expect(page.getByRole("row", { name: "once" })).toHaveCount(1);
});

test("the operator's forms keep an account's default plan, and say what a token and no plan mean", async ({
  page,
  server,
}) => {
  await server.start("");
  await server.api("POST", "/accounts", { name: "ada", plans: ["unlimited", "serverless"], max_brokers: 3 });
  await signInAsOperator(page, server);
  await tab(page, "Accounts");
  await button(page, "Manage").click();
  await fill(dialog(page), { unlimited: false });
  await fill(dialog(page), { unlimited: true, "Maximum brokers": "5" });
  await button(page, "Save").click();
  await expect(dialog(page)).toBeHidden();
  expect(await server.api("GET", "/accounts/ada")).toMatchObject({
    plans: ["unlimited", "serverless"],
    max_brokers: 5,
  });
  await expect(page.getByRole("row", { name: "ada" })).toContainText("0 of 5");
  await button(page, "Manage").click();
  await fill(dialog(page), { unlimited: false, serverless: false });
  await button(page, "Save").click();
  await expect(page.getByRole("row", { name: "ada" })).toContainText("no plan for more");

  await page.getByRole("link", { name: "Account:" }).click();
  await button(page, "New token").click();
  await expect(dialog(page)).toContainText(/The whole server.*delete and sign in to every other account/);
  await fill(dialog(page), { Name: "scripts" });
  await button(page, "Create token").click();
  const token = await page.getByText(/^wmq_/).textContent();
  const [, ...words] = (await page.getByText(/^weirmq --server/).textContent())
    .replace("TOKEN", token)
    .split(" ");
  expect(await server.run(BINARY, words)).toContain("default");
});

test("a request that gets no answer ends with a message, and can be tried again", async ({
  page,
  server,
}) => {
  await signUp(page, await server.start(), "ada");
  await page.clock.install();
  await page.reload();
  let isAsked = false;
  await page.route("**/credentials", () => (isAsked = true), { times: 1 });
  await button(page, "Generate a credential").click();
  await expect.poll(() => isAsked).toBe(true);
  await page.clock.fastForward(30_000);
  await expect(page.getByRole("alert")).toContainText(
    "has not answered in 30 s. The change may still have been made",
  );
  await button(page, "Generate a credential").click();
  await expect(region(page, "Credential")).toContainText("user-");
});

test("a revoked login of the browser client is replaced at the next Connect", async ({ page, server }) => {
  await signUp(page, await server.start(), "ada");
  await connect(page);
  const { username } = (await server.api("GET", "/brokers/ada/credentials")).items.find(
    ({ temporary }) => temporary,
  );
  await server.api("DELETE", `/brokers/ada/credentials/${username}`);
  await expect(region(page, "Connection")).toContainText("DISCONNECT");
  await button(page, "Connect").click();
  await expect(region(page, "Connection")).toContainText("CONNACK 0x00");
});

test("a rule that was added elsewhere is shown, not overwritten, when both have changed the rules", async ({
  page,
  server,
}) => {
  await signUp(page, await server.start(), "ada");
  const path = "/brokers/ada/credentials/pump@ada";
  await server.api("POST", "/brokers/ada/credentials", { username: "pump", acl: rules("allow all a/#") });
  await button(page.getByRole("row", { name: "pump@ada" }), "Edit").click();
  const filters = dialog(page).getByLabel("Filter", { exact: true });
  await filters.fill("mine/#");
  await server.api("PATCH", path, { acl: rules("deny all a/secret", "allow all a/#") });
  await button(dialog(page), "Save").click();
  await expect(dialog(page)).toContainText("fields that nobody else has changed");
  await expect(filters.first()).toHaveValue("a/secret");
});

test("a retained message that has changed is deleted only when that is asked for again", async ({
  page,
  server,
}) => {
  await signUp(page, await server.start(), "ada");
  const retain = (payload) =>
    server.api("POST", "/brokers/ada/publish", { topic: "one", payload, retain: true });
  const count = async () => (await server.api("GET", "/brokers/ada/retained/count")).count;
  await retain("seen");
  await tab(page, "Retained");
  await page.getByRole("treeitem").click();
  await button(page, "Delete").click();
  await retain("unseen");
  await button(dialog(page), "Delete").click();
  await expect(dialog(page)).toContainText("has changed");
  expect(await count()).toBe(1);
  await button(dialog(page), "Delete whatever is there now").click();
  await expect.poll(count).toBe(0);
});
