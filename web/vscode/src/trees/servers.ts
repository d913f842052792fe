/** The side view of WeirMQ servers, with their brokers and clients. */

import type { Schema } from "@weirmq/client/api";
import { counted, words } from "@weirmq/client/format";
import { type Broker, LISTED, type Servers } from "../servers";
import { Item, Items, type Subject } from "./item";

export function serverItems(servers: Servers): Items {
  const brokerItem = (server: string, { name: broker, plan, connections, suspended }: Schema["Broker"]) => {
    const place = { server, broker };
    return new Item(broker, place, {
      key: [server, broker],
      kind: "broker",
      icon: "radio-tower",
      about: `${plan}, ${suspended ? "suspended" : counted(connections, "connection")}`,
      children: () => list(place, "client", servers.clients(place), (client) => clientItem(place, client)),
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
  return new Items(() => servers.saved.all().map(serverItem));
}

function clientItem(place: Broker, { client_id: client, connected, findings }: Schema["Client"]): Item {
  return new Item(
    client,
    { ...place, client },
    {
      key: [place.server, place.broker, client],
      click: "weirmq.showFindings",
      about: findings.map(({ code }) => words(code)).join(", "),
      tooltip: findings[0]?.message,
      ...(findings.length > 0
        ? { icon: "warning", tone: "warn" }
        : { icon: connected ? "circle-filled" : "circle-outline" }),
    },
  );
}

async function list<T>(
  subject: Subject,
  noun: string,
  page: Promise<{ items: T[]; next?: string | null }>,
  item: (one: T) => Item,
): Promise<Item[]> {
  const key = [subject];
  try {
    const { items, next } = await page;
    if (items.length === 0) return [new Item(`No ${noun}s`, subject, { key })];
    const click = noun === "broker" ? "weirmq.connectToBroker" : "weirmq.showFindings";
    const more = new Item(`Search past the first ${LISTED}`, subject, { key, icon: "search", click });
    return [...items.map(item), ...(next ? [more] : [])];
  } catch (error) {
    return [new Item((error as Error).message, subject, { key, icon: "error", tone: "bad" })];
  }
}
