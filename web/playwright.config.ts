import { execFileSync } from "node:child_process";
import { defineConfig } from "@playwright/test";

const FIND = "command -v chromium || command -v chromium-browser || command -v google-chrome";

export default defineConfig({
  testDir: "tests",
  outputDir: "../target/playwright",
  timeout: 120_000,
  expect: { timeout: 30_000 },
  workers: 1,
  forbidOnly: true,
  reporter: "list",
  use: {
    actionTimeout: 30_000,
    viewport: { width: 1280, height: 800 },
    screenshot: "only-on-failure",
    permissions: ["clipboard-read", "clipboard-write"],
    launchOptions: {
      executablePath:
        process.env.TEST_CHROMIUM ?? execFileSync("sh", ["-c", FIND], { encoding: "utf8" }).trim(),
      args: [
        "--disable-gpu",
        "--disable-quic",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
      ],
    },
  },
});
