/** Certificates that have expired, or will. */

import { readFileSync } from "node:fs";
import { join } from "node:path";
import { expect, portalTest as test, region, signInAsOperator, signUp } from "./harness.js";

async function makeCertificate(server, name, days) {
  const openssl = (words) => server.run("openssl", words.split(" "));
  await openssl(`req -new -newkey ed25519 -nodes -subj /CN=${name} -keyout ${name}.key -out ${name}.csr`);
  await openssl(`x509 -req -in ${name}.csr -key ${name}.key -days ${days} -out ${name}.pem`);
  return readFileSync(join(server.folder, `${name}.pem`), "utf8");
}

test("the operator alone sees an expired certificate, and a credential shows when its own expires", async ({
  page,
  server,
}) => {
  await makeCertificate(server, "old", -1);
  const listener = '[[listeners]]\nurl = "mqtts://127.0.0.1:0"\ncert = "old.pem"\nkey = "old.key"';
  await server.start(`[accounts]\nsign_up = true\n${listener}`);
  const certificate = await makeCertificate(server, "pump", 400);
  await server.api("POST", "/brokers/default/credentials", { username: "pump", certificate });

  await signInAsOperator(page, server);
  await expect(page.getByRole("alert")).toContainText(
    'The server certificate "CN=old" in old.pem expired on',
  );
  await page.goto(`${server.url}/brokers/default/connect`);
  await expect(region(page, "All credentials").getByRole("row", { name: /pump/ })).toContainText(
    "(certificate)",
  );

  await page.context().clearCookies();
  await signUp(page, server, "ada");
  const answer = await page.evaluate(() => fetch("/api/v1/server").then((response) => response.json()));
  expect(answer.certificates).toBeNull();
  await expect(page.getByText("old.pem")).toBeHidden();
});
