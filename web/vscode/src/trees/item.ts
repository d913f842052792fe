/** A row of a side view, which knows how to make its children. */

import { createHash } from "node:crypto";
import {
  EventEmitter,
  ThemeColor,
  ThemeIcon,
  type TreeDataProvider,
  TreeItem,
  TreeItemCollapsibleState,
} from "vscode";
import { plain } from "../notify";

const COLOURS = { good: "testing.iconPassed", warn: "list.warningForeground", bad: "list.errorForeground" };

type Children = () => Item[] | Promise<Item[]>;

export interface Looks {
  /** Unique within its view. The editor keeps by it whether the row is open. */
  key: unknown[];
  about?: string;
  tooltip?: string;
  icon?: string;
  tone?: keyof typeof COLOURS;
  /** What menus go by. */
  kind?: string;
  /** The command of a click. It gets the row's subject. */
  click?: string;
  children?: Children;
  isOpen?: boolean;
}

/** What a row is about, and so what a command on it acts on. */
export interface Subject {
  profile?: string;
  topic?: string;
  server?: string;
  broker?: string;
  client?: string;
}

export class Item extends TreeItem {
  readonly subject: Subject;
  readonly children?: Children;

  constructor(label: string, subject: Subject, { key, about, tooltip, icon, tone, ...looks }: Looks) {
    const { None, Collapsed, Expanded } = TreeItemCollapsibleState;
    super(plain(label), looks.children ? (looks.isOpen ? Expanded : Collapsed) : None);
    this.subject = subject;
    this.children = looks.children;
    // A key holds other people's text, and the editor builds paths from ids.
    this.id = createHash("sha256").update(JSON.stringify(key)).digest("hex");
    this.description = about && plain(about);
    this.tooltip = plain(tooltip ?? `${label} ${about ?? ""}`);
    this.iconPath = icon && new ThemeIcon(icon, tone && new ThemeColor(COLOURS[tone]));
    this.contextValue = looks.kind;
    this.command = looks.click
      ? { title: "Show", command: looks.click, arguments: [{ subject }] }
      : undefined;
  }
}

export class Items implements TreeDataProvider<Item> {
  readonly #changes = new EventEmitter<void>();
  readonly onDidChangeTreeData = this.#changes.event;
  readonly #roots: Children;

  constructor(roots: Children) {
    this.#roots = roots;
  }

  refresh(): void {
    this.#changes.fire();
  }

  getTreeItem(item: Item): Item {
    return item;
  }

  getChildren(item?: Item): ReturnType<Children> {
    return (item?.children ?? this.#roots)();
  }
}
