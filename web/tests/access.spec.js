/** Roles, authenticators, and changing a credential in place. */

import { createHmac } from "node:crypto";
import { join } from "node:path";
import { button, dialog, expect, fill, portalTest as test, region, rules, signUp, tab } from "./harness.js";

const SECRET = "a secret of thirty-two bytes, or more";

function token(subject) {
  const parts = [{ alg: "HS256" }, { sub: subject, exp: Math.round(Date.now() / 1000) + 600 }];
  const signed = parts.map((part) => Buffer.from(JSON.stringify(part)).toString("base64url")).join(".");
  return `${signed}.${createHmac("sha256", SECRET).update(signed).digest("base64url")}`;
}

test("an owner admits devices by token and by CA, with a role", async ({ page, server }) => {
  await signUp(page, await server.start(), "ada");
  await tab(page, "Access");
  await button(page, "New role").click();
  await fill(dialog(page), { Name: "device" });
  await button(page, "Create role").click();
  await expect(region(page, "Roles")).toContainText("devices/%u/#");

  await button(page, "New authenticator").click();
  await page.getByRole("radio", { name: "Tokens" }).check();
  await page.getByRole("radio", { name: "Secret" }).check();
  await fill(dialog(page), { Name: "tokens", "Shared secret": "short", Role: "device" });
  await button(page, "Create authenticator").click();
  await expect(dialog(page)).toContainText('In "secret": Give 16');
  await fill(dialog(page), { "Shared secret": SECRET });
  await button(page, "Create authenticator").click();
  await expect(region(page, "Authenticators")).toContainText("Tokens signed");
  const pump = await server.device("ada", "pump", { username: "any@ada", password: token("pump-1") });
  await pump.publishAsync("devices/pump-1/x", "", { qos: 1 });
  await expect(pump.publishAsync("other", "", { qos: 1 })).rejects.toThrow("Not authorized");

  await button(region(page, "Authenticators"), "Edit").click();
  await fill(dialog(page), { Role: "None" });
  await button(page, "Save").click();
  await expect(page.getByRole("dialog")).toBeHidden();
  await pump.publishAsync("other", "", { qos: 1 });

  await server.certificate("company");
  await button(page, "New authenticator").click();
  await page.getByLabel("File for CA").setInputFiles(join(server.folder, "company.pem"));
  await fill(dialog(page), { Name: "tokens" });
  await button(page, "Create authenticator").click();
  await expect(dialog(page)).toContainText("exists already");
  await fill(dialog(page), { Name: "fleet" });
  await button(page, "Create authenticator").click();
  await expect(region(page, "Authenticators")).toContainText("Certificates from CN=company");
});

test("a credential gets a role and another password in place", async ({ page, server }) => {
  await signUp(page, await server.start(), "ada");
  await server.api("PUT", "/brokers/ada/roles/device", { acl: rules("allow all own/#") });
  const [{ username }] = (await server.api("GET", "/brokers/ada/credentials")).items;
  await button(page, "Edit").click();
  await page.getByText("Change how it logs in").click();
  await fill(dialog(page), { Role: "device", "New password": "a new password" });
  await button(page, "Save").click();
  await expect(region(page, "All credentials")).toContainText("Role device");
  await expect(region(page, "Send a first message")).toContainText("own/hello");
  await server.device("ada", "pump", { username, password: "a new password" });
});
