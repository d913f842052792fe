/** What commands work with, and how they ask for what a row has not told them. */

import { CancellationError, type QuickPickItem, type Uri, window } from "vscode";
import type { Connections } from "../connections";
import { plain, showError } from "../notify";
import type { ConnectionPanels } from "../panels/connection";
import type { Servers } from "../servers";
import type { Items, Subject } from "../trees/item";

const TYPING_MS = 200;

export interface Parts {
  root: Uri;
  connections: Connections;
  panels: ConnectionPanels;
  servers: Servers;
  serverItems: Items;
}

/** `file` is set where it comes from a file's menu. */
export type Command = (parts: Parts, subject: Subject & { file?: Uri }) => unknown;

export interface Option extends QuickPickItem {
  value: string;
}

/** Ends the command quietly if the user has backed out. */
export function answered<T>(answer: T | undefined): T {
  if (answer === undefined) throw new CancellationError();
  return answer;
}

/** The only one needs no asking. */
export async function choose(title: string, options: Option[], ifNone: string): Promise<string> {
  if (options.length === 0) throw new Error(ifNone);
  const chosen =
    options.length === 1 ? options[0] : await window.showQuickPick(options.map(asText), { title });
  return answered(chosen).value;
}

/** Asks the server again as the user types, since it may have more than a list can hold. */
export async function search(title: string, find: (text: string) => Promise<Option[]>): Promise<string> {
  const first = await find("");
  const pick = Object.assign(window.createQuickPick<Option>(), { title, items: first.map(asText) });
  let timer: ReturnType<typeof setTimeout> | undefined;
  const fill = async (text: string) => {
    const found = await find(text);
    if (pick.value === text) pick.items = found.map(asText);
  };
  pick.onDidChangeValue((text) => {
    clearTimeout(timer);
    timer = setTimeout(() => void fill(text).catch(showError), TYPING_MS);
  });
  const chosen = await new Promise<Option | undefined>((resolve) => {
    pick.onDidAccept(() => pick.selectedItems[0] && resolve(pick.selectedItems[0]));
    pick.onDidHide(() => resolve(undefined));
    pick.show();
  });
  clearTimeout(timer);
  pick.dispose();
  return answered(chosen).value;
}

/** Those that are connected come first. */
export async function chooseProfile(
  { connections }: Parts,
  { profile }: Subject,
  title: string,
): Promise<string> {
  const options = connections.profiles.all().map(({ id, settings }) => {
    const isOpen = connections.store.get(id)?.status.phase === "connected";
    return {
      value: id,
      label: settings.name,
      description: settings.url + (isOpen ? ", connected" : ""),
      isOpen,
    };
  });
  options.sort((a, b) => Number(b.isOpen) - Number(a.isOpen));
  return (
    profile ?? choose(title, options, "There is no connection yet. Make one with WeirMQ: New Connection.")
  );
}

function asText(option: Option): Option {
  return { ...option, label: plain(option.label), description: plain(option.description ?? "") };
}
