/** Runs the real `weirmq` on loopback, on ports that the system picks. */

import { execFile, spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { promisify } from "node:util";
import { test as base, expect } from "@playwright/test";
import mqtt from "mqtt";

export { expect };
export const ROOT = join(import.meta.dirname, "../..");
export const BINARY = process.env.TEST_WEIRMQ ?? join(ROOT, "target/debug/weirmq");
export const PASSWORD = "correct horse battery";
const ENV = Object.fromEntries(Object.entries(process.env).filter(([name]) => !name.startsWith("WEIRMQ_")));
const SCHEMES = ["mqtt", "mqtts", "ws", "wss"];

class Server {
  folder = mkdtempSync(join(tmpdir(), "weirmq-"));
  #processes = [];
  #clients = [];

  /** `listener` is text for each listener's table. */
  async start(config = "[accounts]\nsign_up = true", listener = "", http = "127.0.0.1:0") {
    const tables = SCHEMES.map((scheme) => `[[listeners]]\nurl = "${scheme}://127.0.0.1:0"\n${listener}`);
    writeFileSync(join(this.folder, "c.toml"), [config, ...tables].join("\n"));
    return this.#serve(http);
  }

  /** Stops it cleanly, and starts it again with the same HTTP address. */
  async restart() {
    this.process.kill();
    await once(this.process, "exit");
    return this.#serve(new URL(this.url).host);
  }

  async #serve(http) {
    this.process = this.spawn(BINARY, ["serve", "--config", "c.toml", "--http", http, "--workers", "2"]);
    await expect.poll(() => this.process.output).toContain("Ready.");
    const urls = this.process.output.match(/\w+:\/\/\S+/g);
    this.urls = Object.fromEntries(urls.toReversed().map((url) => [url.split(":")[0], url]));
    this.url = this.urls.http ?? this.urls.https;
    this.link = urls.find((url) => url.includes("#"));
    this.ca = join(this.folder, "weirmq-data/tls/ca.pem");
    this.token = readFileSync(join(this.folder, "weirmq-data/admin-token"), "utf8").trim();
    return this;
  }

  /** Starts a program that runs until the test ends. `output` collects what it prints. */
  spawn(program, args, env = {}) {
    const child = spawn(program, args, { cwd: this.folder, env: { ...ENV, ...env }, detached: true });
    child.output = "";
    [child.stdout, child.stderr].forEach((stream) => stream.on("data", (text) => (child.output += text)));
    this.#processes.push(child);
    return child;
  }

  /** Runs a program to completion, and returns its standard output. */
  async run(program, args, env = {}) {
    return (
      await promisify(execFile)(program, args, { cwd: this.folder, env: { ...ENV, ...env }, timeout: 60_000 })
    ).stdout;
  }

  async api(method, path, body) {
    const headers = { authorization: `Bearer ${this.token}` };
    const response = await fetch(`${this.url}/api/v1${path}`, {
      method,
      headers,
      body: body && JSON.stringify(body),
    });
    const text = await response.text();
    expect(response.ok, text).toBe(true);
    return text && JSON.parse(text);
  }

  /** Makes `name.pem` and `name.key`, self-signed unless `more` names a CA, and returns the certificate. */
  async certificate(name, ...more) {
    const key = `-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout ${name}.key`;
    await this.run("openssl", [...`req -x509 ${key} -subj /CN=${name} -out ${name}.pem`.split(" "), ...more]);
    return readFileSync(join(this.folder, `${name}.pem`), "utf8");
  }

  /** An MQTT.js client with a credential of its own, unless `options` has a login. */
  async device(broker, clientId, options = {}) {
    const { username, password } = options.username
      ? options
      : await this.api("POST", `/brokers/${broker}/credentials`, {});
    const settings = { protocolVersion: 5, reconnectPeriod: 0, clientId, username, password, ...options };
    const client = await mqtt.connectAsync(this.urls.mqtt, settings);
    client.got = [];
    client.on("message", (topic, payload, packet) => client.got.push(packet)).on("error", () => {});
    this.#clients.push(client);
    return client;
  }

  async stop() {
    this.#clients.forEach((client) => client.end(true));
    for (const child of this.#processes.filter((one) => one.exitCode === null && one.signalCode === null)) {
      process.kill(-child.pid, "SIGKILL");
      await once(child, "exit");
    }
    rmSync(this.folder, { recursive: true, maxRetries: 5 });
    expect(this.process?.output ?? "").not.toContain("panicked");
  }
}

export const test = base.extend({
  // eslint-disable-next-line no-empty-pattern -- Playwright reads a fixture's needs from this pattern.
  server: async ({}, use) => {
    const server = new Server();
    await use(server);
    await server.stop();
  },
});

/** For the portal: any script error, breach of the content security policy or dialog fails the test. */
export const portalTest = test.extend({
  page: async ({ page }, use) => {
    const faults = [];
    page.on("pageerror", (error) => faults.push(error.message));
    page.on("dialog", (dialog) => faults.push(`dialog: ${dialog.message()}`));
    page.on(
      "console",
      (line) => /Content.Security.Policy|Trusted/i.test(line.text()) && faults.push(line.text()),
    );
    await use(page);
    expect(faults).toEqual([]);
  },
});

export const button = (scope, name) => scope.getByRole("button", { name, exact: true });
export const region = (scope, name) => scope.getByRole("region", { name, exact: true });
export const group = (scope, name) => scope.getByRole("group", { name, exact: true });
export const dialog = (page) => page.getByRole("dialog").last();
export const tab = (page, name) =>
  page.getByRole("navigation").getByRole("link", { name, exact: true }).click();

/** Fills in fields by their labels. */
export async function fill(scope, values) {
  for (const [label, value] of Object.entries(values)) {
    const control = scope.getByLabel(label, { exact: true });
    if (typeof value === "boolean") await control.setChecked(value);
    else if (await control.evaluate((element) => element.tagName === "SELECT"))
      await control.selectOption({ label: value });
    else await control.fill(value);
  }
}

export async function signUp(page, server, name) {
  await page.goto(`${server.url}/sign-up`);
  await fill(page, { Name: name, Password: PASSWORD });
  await button(page, "Create account").click();
  await expect(region(page, "Send a first message")).toBeVisible();
}

export async function signInAsOperator(page, server) {
  await page.goto(server.link);
  await fill(page, { "New password": PASSWORD });
  await button(page, "Set password").click();
  await expect(page.getByRole("heading", { name: "Brokers" })).toBeVisible();
}

/** Returns what a Copy button puts on the clipboard. */
export async function copy(page, what) {
  await button(page, `Copy ${what}`).click();
  return page.evaluate(() => navigator.clipboard.readText());
}

/** Access rules from texts such as `allow publish a/#`. */
export const rules = (...texts) =>
  texts.map((text) => text.split(" ")).map(([effect, action, filter]) => ({ effect, action, filter }));

/** Holds back the page's background reads of these URLs, so that it goes on showing what it has. Returns their release. */
export async function holdReads(page, pattern) {
  const { promise, resolve } = deferred();
  await page.route(pattern, async (route) => {
    if (route.request().method() === "GET") await promise;
    await route.continue().catch(() => {});
  });
  return resolve;
}

function deferred() {
  let resolve;
  return { promise: new Promise((done) => (resolve = done)), resolve };
}

/** Connects the browser client with its default settings. */
export async function connect(page) {
  await tab(page, "Browser client");
  await button(page, "Connect").click();
  await expect(region(page, "Subscribe")).toContainText("SUBACK 0x02 Granted QoS 2");
}

export async function connectWith(page, settings, opener = "Choose settings") {
  await button(page, opener).click();
  await fill(page.getByRole("dialog"), settings);
  await button(page.getByRole("dialog"), "Connect").click();
  await expect(page.getByRole("dialog")).toBeHidden();
}

export async function subscribe(page, values) {
  await fill(region(page, "Subscribe"), values);
  await button(page, "Subscribe").click();
}

export async function publish(page, values, verb = "Publish") {
  await fill(region(page, "Publish"), values);
  await button(page, verb).click();
}

export const messages = (page) => region(page, "Messages").getByRole("option");
