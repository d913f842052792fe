/** Installs the packaged extension into a real editor, code-server, and opens that in the browser. */

import { mkdirSync, readFileSync, writeFileSync } from "node:fs";
import { delimiter, join } from "node:path";
import { ROOT, button, expect, fill, test as base } from "./harness.js";

const BIN = join(process.env.TEST_EDITOR ?? join(ROOT, "target/editor"), "bin");
const { name, version } = JSON.parse(readFileSync(join(ROOT, "web/vscode/package.json"), "utf8"));
const SETTINGS = {
  "workbench.startupEditor": "none",
  "workbench.colorTheme": "Default Dark Modern",
  "workbench.secondarySideBar.defaultVisibility": "hidden",
  "workbench.tips.enabled": false,
  "chat.disableAIFeatures": true,
  "extensions.autoCheckUpdates": false,
  "files.autoSave": "off",
  "git.enabled": false,
};

class Editor {
  constructor(page, server) {
    this.page = page;
    this.server = server;
    this.home = join(server.folder, "editor");
    this.work = join(server.folder, "greenhouse");
    mkdirSync(this.work, { recursive: true });
  }

  async start() {
    const { page, server, home } = this;
    mkdirSync(join(home, "User"), { recursive: true });
    writeFileSync(join(home, "User/settings.json"), JSON.stringify(SETTINGS));
    writeFileSync(join(home, "config.yaml"), "bind-addr: 127.0.0.1:0\nauth: none");
    const env = { PATH: BIN + delimiter + process.env.PATH, EXTENSIONS_GALLERY: "{}", HOME: home, PORT: "" };
    const flags = [
      `--config=${home}/config.yaml`,
      `--user-data-dir=${home}`,
      `--extensions-dir=${home}/extensions`,
    ];
    const vsix = join(ROOT, `web/vscode/${name}-${version}.vsix`);
    await server.run(join(BIN, "code-server"), [...flags, "--install-extension", vsix], env);
    const quiet = ["telemetry", "update-check", "workspace-trust", "proxy"].map((one) => `--disable-${one}`);
    const running = server.spawn(join(BIN, "code-server"), [...flags, ...quiet, this.work], env);
    await expect.poll(() => running.output).toContain("listening on http://127.0.0.1:");
    await this.open(running.output.match(/http:\/\/127\S+/)[0]);
    await expect(button(page, "New Connection").last()).toBeVisible();
    await expect(page.getByText("Connect to any MQTT broker")).toBeVisible();
  }

  async open(url) {
    this.url = url;
    await this.page.goto(url);
    await this.page.getByRole("tab", { name: "WeirMQ" }).click();
  }

  /** Another window of the same editor, without a folder. */
  async newWindow() {
    const other = new Editor(await this.page.context().newPage(), this.server);
    await other.open(`${this.url}?ew=true`);
    return other;
  }

  /** The panel that is in view. */
  get panel() {
    return this.page.locator("iframe.webview:visible").contentFrame().locator("#active-frame").contentFrame();
  }

  get notifications() {
    return this.page.locator(".notifications-toasts");
  }

  row(name) {
    return this.page.locator(".sidebar").getByRole("treeitem", { name });
  }

  /** Clicks a button that a tree view's row shows on hover. */
  async act(row, verb) {
    await this.page.bringToFront();
    await expect(async () => {
      await this.row(row).hover({ timeout: 2000 });
      await button(this.row(row), verb).click({ timeout: 2000 });
    }).toPass({ timeout: 60_000 });
  }

  /** Fills in the quick input box, once it shows this text. */
  async answer(shown, text) {
    const box = this.page.locator(".quick-input-widget");
    await expect(box).toContainText(shown);
    await box.locator("input[aria-describedby]").fill(text);
    await this.page.keyboard.press("Enter");
  }

  /** Types into the command centre, and takes the entry with this label. */
  async pick(typed, label) {
    const box = this.page.locator(".quick-input-widget");
    await this.page.locator(".command-center-quick-pick").click();
    await box.locator("input[aria-describedby]").fill(typed);
    await box.getByRole("option", { name: label }).first().click();
  }

  async command(title) {
    await this.pick(`>${title}`, title);
  }

  async connect(settings) {
    await this.command("WeirMQ: New Connection");
    await this.saveAndConnect(settings);
  }

  async reconnect(settings) {
    await button(this.panel, "Settings").click();
    await this.saveAndConnect(settings);
  }

  async saveAndConnect(settings) {
    await fill(this.panel, settings);
    await button(this.panel, "Save and connect").click();
  }
}

export const test = base.extend({
  editor: async ({ page, server }, use) => {
    await use(new Editor(page, server));
    await page.close();
  },
});
