/** The side view of connections, with their subscriptions and topics. */

import { count, plural } from "@weirmq/client/format";
import type { ConnectionSettings, ConnectionStatus, Subscription, Topic } from "@weirmq/client/model";
import { preview } from "@weirmq/client/payload";
import { formatOutcome } from "@weirmq/client/reasons";
import type { ConnectionState } from "@weirmq/client/store";
import type { Branch } from "@weirmq/client/tree";
import { Disposable, window } from "vscode";
import type { Connections } from "../connections";
import type { Profile } from "../model";
import { describe } from "../notify";
import { Item, ItemProvider, type ItemOptions } from "./item";

/** The editor's window draws every row of every open branch again at each refresh. */
const REFRESH_MS = 1000;
const MAX_CHILDREN = 200;

export function connectionView(connections: Connections): Disposable {
  const items = new ItemProvider(() =>
    connections.profiles.all().map((profile) => profileItem(profile, connections)),
  );
  const view = window.createTreeView("weirmq.connections", {
    treeDataProvider: items,
    showCollapseAll: true,
  });
  let timer: ReturnType<typeof setTimeout> | undefined;
  let refreshedAt = 0;
  const refresh = () => {
    timer = undefined;
    refreshedAt = performance.now();
    items.refresh();
  };
  const changes = connections.onChange(() => {
    timer ??= setTimeout(refresh, Math.max(0, refreshedAt + REFRESH_MS - performance.now()));
  });
  return Disposable.from(view, changes, new Disposable(() => clearTimeout(timer)));
}

function profileItem({ id, settings }: Profile, connections: Connections): Item {
  const connection = connections.store.get(id);
  const children = connection && (() => [subscriptionsItem(connection), topicsItem(connection)]);
  const options = { key: [id, !connection], click: "weirmq.open", children, isOpen: true };
  return new Item(
    settings.name,
    { profile: id },
    { ...options, ...state(settings, connection?.status, connections.isOutdated(id)) },
  );
}

function state(
  { name, url }: ConnectionSettings,
  status: ConnectionStatus | undefined,
  isOutdated: boolean,
): Partial<ItemOptions> {
  if (status?.phase === "connected" && isOutdated)
    return { kind: "open", icon: "warning", tone: "warn", about: `old settings, ${status.settings.url}` };
  if (status?.phase === "connected") return { kind: "open", icon: "circle-filled", tone: "good", about: url };
  if (status?.phase === "connecting") return { kind: "open", icon: "loading~spin", about: "Connecting" };
  const outcome = status?.closeReason ?? status?.connack;
  if (!outcome || outcome.ok || isOutdated) return { kind: "closed", icon: "circle-outline", about: url };
  return {
    kind: "closed",
    icon: "error",
    tone: "bad",
    about: formatOutcome(outcome),
    tooltip: `${name}: ${describe(outcome)}`,
  };
}

function subscriptionsItem({ id, status }: ConnectionState): Item {
  const subscriptions = status.subscriptions.filter(({ purpose }) => purpose === "wanted");
  const item = ({ filter, outcome }: Subscription) =>
    new Item(
      filter,
      { profile: id, topic: filter },
      {
        key: [id, "filter", filter],
        kind: "subscription",
        about: outcome && formatOutcome(outcome),
        tooltip: outcome && `${filter}: ${describe(outcome)}`,
        ...(outcome?.ok === false ? { icon: "error", tone: "bad" } : { icon: "filter" }),
      },
    );
  const children = subscriptions.length > 0 ? () => subscriptions.map(item) : undefined;
  const options = {
    key: [id, "filters", !children],
    about: count(subscriptions.length),
    children,
    isOpen: true,
  };
  return new Item("Subscriptions", { profile: id }, options);
}

function topicsItem({ id, topics: { root } }: ConnectionState): Item {
  const children = root.hasChildren ? () => branchItems(id, root) : undefined;
  const options = { key: [id, "topics", !children], about: count(root.size), children, isOpen: true };
  return new Item("Topics", { profile: id }, options);
}

function branchItems(profile: string, { children, path }: Branch<Topic>): Item[] {
  const items = children.slice(0, MAX_CHILDREN).map((branch) => {
    const { value, level, path, size, hasChildren } = branch;
    const about = value ? preview(value.last.payload) : plural(size, "topic");
    return new Item(
      level || "(empty level)",
      { profile, topic: path },
      {
        key: [profile, "topic", path],
        kind: "topic",
        about,
        tooltip: `${path} (${value ? plural(value.count, "message") : about})`,
        click: value && "weirmq.open",
        children: hasChildren ? () => branchItems(profile, branch) : undefined,
      },
    );
  });
  const more = children.length - items.length;
  const options = { key: [profile, "more", path], about: "in the panel", click: "weirmq.open" };
  return more > 0 ? [...items, new Item(`${count(more)} more`, { profile, topic: path }, options)] : items;
}
