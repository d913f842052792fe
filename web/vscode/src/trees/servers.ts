/** The side view of WeirMQ servers, with their brokers and clients. */

import type { Schema } from "@weirmq/client/api";
import { plural, humanize } from "@weirmq/client/format";
import { Disposable, window } from "vscode";
import { type Broker, MAX_LISTED, type Servers } from "../servers";
import { Item, ItemProvider, type CommandTarget } from "./item";

const POLL_MS = 3000;

/** While the view is visible, it follows the servers. */
export function serverView(items: ItemProvider): Disposable {
  const view = window.createTreeView("weirmq.servers", { treeDataProvider: items });
  let isPolling = false;
  const timer = setInterval(() => {
    if (!view.visible || isPolling) return;
    isPolling = true;
    void items.refreshIfChanged().finally(() => (isPolling = false));
  }, POLL_MS);
  return Disposable.from(view, new Disposable(() => clearInterval(timer)));
}

export function serverItems(servers: Servers): ItemProvider {
  const brokerItem = (server: string, { name: broker, plan, connections, suspended }: Schema["Broker"]) => {
    const target = { server, broker };
    return new Item(broker, target, {
      key: [server, broker],
      kind: "broker",
      icon: "radio-tower",
      about: `${plan}, ${suspended ? "suspended" : plural(connections, "connection")}`,
      children: () => list(target, "client", servers.clients(target), (client) => clientItem(target, client)),
    });
  };
  const serverItem = ({ id: server }: { id: string }) =>
    new Item(
      server.replace(/^\w+:\/\//, ""),
      { server },
      {
        key: [server],
        kind: "server",
        icon: "server",
        isOpen: true,
        children: () => list({ server }, "broker", servers.brokers(server), (one) => brokerItem(server, one)),
      },
    );
  return new ItemProvider(() => servers.saved.all().map(serverItem));
}

function clientItem(target: Broker, { client_id: client, connected, findings }: Schema["Client"]): Item {
  return new Item(
    client,
    { ...target, client },
    {
      key: [target.server, target.broker, client],
      click: "weirmq.showFindings",
      about: findings.map(({ code }) => humanize(code)).join(", "),
      ...(findings.length > 0
        ? { icon: "warning", tone: "warn" }
        : { icon: connected ? "circle-filled" : "circle-outline" }),
    },
  );
}

async function list<T>(
  target: CommandTarget,
  noun: string,
  page: Promise<{ items: T[]; next?: string | null }>,
  item: (one: T) => Item,
): Promise<Item[]> {
  const key = [target];
  try {
    const { items, next } = await page;
    if (items.length === 0) return [new Item(`No ${noun}s`, target, { key })];
    const click = noun === "broker" ? "weirmq.connectToBroker" : "weirmq.showFindings";
    const more = new Item(`Search past the first ${MAX_LISTED}`, target, { key, icon: "search", click });
    return [...items.map(item), ...(next ? [more] : [])];
  } catch (error) {
    return [new Item((error as Error).message, target, { key, icon: "error", tone: "bad" })];
  }
}
