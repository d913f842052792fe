/** The portal of a cluster, with a real NATS server. */

import AxeBuilder from "@axe-core/playwright";
import { join } from "node:path";
import {
  BINARY,
  ROOT,
  connect,
  expect,
  messages,
  portalTest as test,
  region,
  signInAsOperator,
} from "./harness.js";

test("it shows nodes and partitions as they move, and reaches a broker on another node", async ({
  page,
  server,
}, info) => {
  const binary = (await server.run(join(ROOT, "scripts/install-nats"), [])).trim();
  const nats = server.spawn(binary, [
    "--jetstream",
    "--store_dir",
    "nats",
    "--addr",
    "127.0.0.1",
    "--port",
    "-1",
  ]);
  await expect.poll(() => nats.output).toContain("Server is ready");
  const url = `nats://${nats.output.match(/connections on (\S+)/)[1]}`;
  await signInAsOperator(
    page,
    await server.start(`durability = "os"\n[cluster]\nnats = ["${url}"]\nnode_name = "first"`),
  );
  await page.getByRole("link", { name: "Cluster" }).click();
  await expect(region(page, "Nodes")).toContainText(/1 of 1.*16 of 16/);

  const flags = [
    "--durability",
    "os",
    "--data-dir",
    "second",
    "--listen",
    "mqtt://127.0.0.1:0",
    "--http",
    "127.0.0.1:0",
  ];
  const second = server.spawn(BINARY, ["serve", "--cluster", url, "--node-name", "<b>second", ...flags]);
  await expect(region(page, "Partitions").getByRole("row", { name: "<b>second Serving" })).toHaveCount(8);
  await page.screenshot({ path: info.outputPath("cluster.png"), fullPage: true, caret: "initial" });
  const { violations } = await new AxeBuilder({ page })
    .withTags(["wcag2a", "wcag2aa"])
    .setLegacyMode()
    .analyze();
  expect(violations.map(({ id }) => id)).toEqual([]);

  let broker;
  for (let number = 0; broker?.node !== "<b>second"; number++)
    broker = await server.api("POST", "/brokers", { name: `b${number}` });
  await page.goto(`${server.url}/brokers/${broker.name}`);
  await connect(page);
  await (await server.device(broker.name, "far")).publishAsync("over/the/link", "hello", { qos: 1 });
  await expect(messages(page)).toContainText(["over/the/link"]);

  second.kill("SIGTERM");
  await expect(region(page, "Connection")).toContainText("0x8B");
  await page.getByRole("link", { name: "Cluster" }).click();
  await expect(region(page, "Nodes")).toContainText(/1 of 1.*16 of 16/);
});
