/** Snippets run as they are shown, for every kind of credential, also behind a proxy with HTTPS. */

import { once } from "node:events";
import { copyFileSync, mkdirSync, symlinkSync, writeFileSync } from "node:fs";
import { connect as connectTcp, createServer } from "node:net";
import { delimiter, join } from "node:path";
import {
  ROOT,
  button,
  connect,
  copy,
  dialog,
  expect,
  fill,
  portalTest as test,
  publish,
  region,
  rules,
  signInAsOperator,
  signUp,
  tab,
} from "./harness.js";

const PROGRAMS = {
  Python: ["hello.py", join(ROOT, "target/venv/bin/python")],
  "MQTT.js": ["hello.mjs", process.execPath],
};

function prepareFolder(server) {
  symlinkSync(join(ROOT, "web/node_modules"), join(server.folder, "node_modules"));
  copyFileSync(server.ca, join(server.folder, "ca.pem"));
}

/** Runs the Python and the MQTT.js snippet for this address, and returns what each prints. */
async function runPrograms(page, server, address, env) {
  const outputs = [];
  for (const [tool, [file, runner]] of Object.entries(PROGRAMS)) {
    await fill(page, { [tool]: true, Address: address });
    writeFileSync(join(server.folder, file), await copy(page, file));
    outputs.push(await server.run(runner, [file], env));
  }
  return outputs;
}

const both = (pattern) => [expect.stringMatching(pattern), expect.stringMatching(pattern)];

test("they use a topic that the rules allow and the pinned id, and follow an edit", async ({
  page,
  server,
}) => {
  await signUp(page, await server.start(), "ada");
  prepareFolder(server);
  await button(page, "New credential").click();
  await fill(dialog(page), {
    Username: "pump",
    Password: "a chosen one",
    "Limit it with access rules": true,
  });
  await button(page, "Create credential").click();
  await expect(region(page, "Credential")).toContainText("pump@ada");
  for (const scheme of ["mqtt", "mqtts"]) {
    await fill(page, { Address: server.urls[scheme] });
    expect(await server.run("sh", ["-c", await copy(page, "Publish and receive")])).toMatch(
      /^devices\/client\w+\/hello Hello/,
    );
  }
  for (const scheme of ["mqtt", "mqtts", "ws", "wss"])
    expect(await runPrograms(page, server, server.urls[scheme])).toEqual(
      both(/devices\/client\w+\/hello .*Hello from/),
    );

  const acl = rules(
    "deny publish up/#",
    "allow publish up/+",
    "allow publish readings/%u",
    "allow subscribe down/#",
  );
  await server.api("PATCH", "/brokers/ada/credentials/pump@ada", { acl, client_id: "pump-1" });
  await expect(page.getByLabel("hello.mjs", { exact: true })).toContainText(
    /pump-1.*down\/hello.*readings\/pump@ada/s,
  );
  expect(await runPrograms(page, server, server.urls.mqtt)).toEqual(both(/Subscribed.\nPublished./));
  await server.api("PATCH", "/brokers/ada/credentials/pump@ada", { acl: [] });
  await expect(region(page, "Send a first message")).toContainText("No topic was found");
});

test("they log in with a certificate, whether the server's is from its own CA or a public one", async ({
  page,
  server,
}) => {
  await server.certificate("devices");
  const certificate = await server.certificate("client", "-CA", "devices.pem", "-CAkey", "devices.key");
  await server.certificate("public", "-addext", "subjectAltName=IP:127.0.0.3");
  const listener = (url, more = "") => `[[listeners]]\nurl = "${url}"\nclient_ca = "devices.pem"\n${more}\n`;
  const publicPair = 'cert = "public.pem"\nkey = "public.key"';
  await server.start(
    listener("mqtts://127.0.0.2:0") +
      listener("wss://127.0.0.2:0") +
      listener("mqtts://127.0.0.3:0", publicPair),
  );
  const [own, webSocket, withPublicCa] = server.process.output.match(/\w+:\/\/127\.0\.0\.[23]\S+/g);
  prepareFolder(server);
  await server.api("POST", "/brokers/default/credentials", {
    username: "pump",
    certificate,
    client_id: "pump-1",
  });
  await signInAsOperator(page, server);
  await page.goto(`${server.url}/brokers/default/connect`);
  await button(page, "Snippets").click();
  await expect(region(page, "Credential")).toContainText("None is needed");

  await fill(page, { Address: own });
  expect(await server.run("sh", ["-c", await copy(page, "Publish and receive")])).toContain("Hello from");
  // A folder of the test's own stands in for the system's.
  mkdirSync(join(server.folder, "trusted"));
  copyFileSync(join(server.folder, "public.pem"), join(server.folder, "trusted/public.pem"));
  await server.run("openssl", ["rehash", "trusted"]);
  await fill(page, { Address: withPublicCa });
  const command = (await copy(page, "Publish and receive")).replace("/etc/ssl/certs", "trusted");
  expect(await server.run("sh", ["-c", command])).toContain("Hello from");
  for (const address of [own, webSocket])
    expect(await runPrograms(page, server, address)).toEqual(both(/Hello from/));
});

async function freePort() {
  const probe = createServer().listen(0, "127.0.0.1");
  await once(probe, "listening");
  const { port } = probe.address();
  await new Promise((resolve) => probe.close(resolve));
  return port;
}

/** Starts nginx with TLS in front of the HTTP port. scripts/install-peers provides it. */
async function startProxy(server, port) {
  const folders = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map((kind) => `${kind}_temp_path .;`);
  writeFileSync(
    join(server.folder, "nginx.conf"),
    `daemon off; master_process off; pid nginx.pid; events {}
    http {
      access_log off; gzip on; gzip_types application/json; ${folders.join(" ")}
      server {
        listen 127.0.0.1:${port} ssl; ssl_certificate site.pem; ssl_certificate_key site.key;
        location / {
          proxy_pass ${server.url}; proxy_http_version 1.1;
          proxy_set_header Upgrade $http_upgrade; proxy_set_header Connection upgrade;
          proxy_set_header X-Forwarded-For $remote_addr;
        }
      }
    }`,
  );
  const unpacked = join(ROOT, "target/peers");
  const PATH = [process.env.PATH, "/usr/sbin", join(unpacked, "usr/sbin")].join(delimiter);
  server.spawn("nginx", ["-e", "stderr", "-p", server.folder, "-c", "nginx.conf"], { PATH });
  await expect(async () => {
    const socket = connectTcp(port, "127.0.0.1");
    await once(socket, "connect");
    socket.destroy();
  }).toPass();
}

test.describe(() => {
  test.use({ ignoreHTTPSErrors: true });

  test("behind nginx with HTTPS and a public_url, two windows, the client, a trace and the snippets work", async ({
    page,
    server,
  }) => {
    const [port, inner] = [await freePort(), await freePort()];
    const site = `https://localhost:${port}`;
    await server.certificate("site", "-addext", "subjectAltName=DNS:localhost");
    await server.start(
      `[http]\npublic_url = "${site}"\ntrusted_proxies = ["127.0.0.1"]`,
      "",
      `127.0.0.1:${inner}`,
    );
    server.url = `http://127.0.0.1:${inner}`;
    await startProxy(server, port);
    prepareFolder(server);
    expect(server.link).toContain(site);
    await signInAsOperator(page, server);
    await page.getByRole("link", { name: "default" }).click();
    const other = await page.context().newPage();
    await other.goto(`${site}/brokers/default/trace?topic=hello`);
    await expect(other.getByRole("status").filter({ hasText: "Live" })).toBeVisible();
    await connect(page);
    await expect(region(page, "Connection")).not.toContainText("may not lead");
    await publish(page, { Topic: "hello" });
    await expect(other.getByRole("listbox")).toContainText("delivered");

    await tab(page, "Connect");
    await button(page, "Generate a credential").click();
    await expect(region(page, "Credential")).toContainText("user-");
    const trust = { SSL_CERT_FILE: "site.pem", NODE_EXTRA_CA_CERTS: "site.pem" };
    expect(await runPrograms(page, server, `wss://localhost:${port}/mqtt`, trust)).toEqual(
      both(/Hello from/),
    );

    await tab(other, "Connect");
    for (const [window, limit] of [
      [page, "5"],
      [other, "9"],
    ]) {
      await button(window.getByRole("row", { name: "user-" }), "Edit").click();
      await fill(dialog(window), { "Maximum messages in flight": limit });
    }
    await button(page, "Save").click();
    await expect(dialog(page)).toBeHidden();
    await button(other, "Save").click();
    await expect(dialog(other).getByRole("alert")).toContainText("has changed since you read it");
  });
});
