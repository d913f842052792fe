/** A row of a tree view in the side bar. It creates its children on demand. */

import { createHash } from "node:crypto";
import {
  EventEmitter,
  ThemeColor,
  ThemeIcon,
  type TreeDataProvider,
  TreeItem,
  TreeItemCollapsibleState,
} from "vscode";
import { sanitize } from "../notify";

const COLOURS = { good: "testing.iconPassed", warn: "list.warningForeground", bad: "list.errorForeground" };

type Children = () => Item[] | Promise<Item[]>;

export interface ItemOptions {
  /** Unique within its view. The editor uses it to remember whether the row is expanded. */
  key: unknown[];
  about?: string;
  tooltip?: string;
  icon?: string;
  tone?: keyof typeof COLOURS;
  /** The `contextValue` that selects the row's menu items. */
  kind?: string;
  /** The command that a click runs. It receives the row's target. */
  click?: string;
  children?: Children;
  isOpen?: boolean;
}

/** What a row stands for, which a command on that row acts on. */
export interface CommandTarget {
  profile?: string;
  topic?: string;
  server?: string;
  broker?: string;
  client?: string;
}

export class Item extends TreeItem {
  readonly target: CommandTarget;
  readonly children?: Children;

  constructor(
    label: string,
    target: CommandTarget,
    { key, about, tooltip, icon, tone, ...options }: ItemOptions,
  ) {
    const { None, Collapsed, Expanded } = TreeItemCollapsibleState;
    const state = options.isOpen ? Expanded : Collapsed;
    super(sanitize(label), options.children ? state : None);
    this.target = target;
    this.children = options.children;
    // Hash the key: it can hold untrusted text, and the editor joins ids into paths.
    this.id = createHash("sha256").update(JSON.stringify(key)).digest("hex");
    this.description = about && sanitize(about);
    this.tooltip = sanitize(tooltip ?? `${label} ${about ?? ""}`);
    this.iconPath = icon && new ThemeIcon(icon, tone && new ThemeColor(COLOURS[tone]));
    this.contextValue = options.kind;
    this.command = options.click
      ? { title: "Show", command: options.click, arguments: [{ target }] }
      : undefined;
  }
}

export class ItemProvider implements TreeDataProvider<Item> {
  readonly #changes = new EventEmitter<void>();
  readonly onDidChangeTreeData = this.#changes.event;
  readonly #roots: Children;
  /** The lists that the editor has asked for since the last refresh, each with how it looked. */
  readonly #shown = new Map<Children, string>();

  constructor(roots: Children) {
    this.#roots = roots;
  }

  refresh(): void {
    this.#shown.clear();
    this.#changes.fire();
  }

  /** A refresh shows a progress bar and can lose a click, so this first looks whether one is needed. */
  async refreshIfChanged(): Promise<void> {
    const checks = Array.from(
      this.#shown,
      async ([children, looks]) => appearance(await children()) !== looks,
    );
    if ((await Promise.all(checks)).includes(true)) this.refresh();
  }

  getTreeItem(item: Item): Item {
    return item;
  }

  async getChildren(item?: Item): Promise<Item[]> {
    const children = item?.children ?? this.#roots;
    const items = await children();
    this.#shown.set(children, appearance(items));
    return items;
  }
}

function appearance(items: Item[]): string {
  return JSON.stringify(
    items.map(({ id, label, description, iconPath }) => [id, label, description, iconPath]),
  );
}
