/** The services that commands use, and prompts for a target that no clicked row has supplied. */

import { CancellationError, type QuickPickItem, type Uri, window } from "vscode";
import type { Connections } from "../connections";
import { sanitize, showError } from "../notify";
import type { ConnectionPanels } from "../panels/connection";
import type { Servers } from "../servers";
import type { ItemProvider, CommandTarget } from "../trees/item";

const TYPING_MS = 200;

export interface CommandContext {
  root: Uri;
  connections: Connections;
  panels: ConnectionPanels;
  servers: Servers;
  serverItems: ItemProvider;
}

/** `file` is set when the command was run from a file's context menu. */
export type Command = (context: CommandContext, target: CommandTarget & { file?: Uri }) => unknown;

export interface Option extends QuickPickItem {
  value: string;
}

/** Ends the command quietly if the user dismissed the prompt. */
export function orCancel<T>(answer: T | undefined): T {
  if (answer === undefined) throw new CancellationError();
  return answer;
}

/** Prompts for one of the options, unless there is only one. */
export async function choose(title: string, options: Option[], ifNone: string): Promise<string> {
  if (options.length === 0) throw new Error(ifNone);
  const chosen =
    options.length === 1 ? options[0] : await window.showQuickPick(options.map(asText), { title });
  return orCancel(chosen).value;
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
  return orCancel(chosen).value;
}

/** The target's profile, or else prompts for one. Connected profiles are listed first. */
export async function chooseProfile(
  { connections }: CommandContext,
  { profile }: CommandTarget,
  title: string,
): Promise<string> {
  const options = connections.profiles.all().map(({ id, settings }) => {
    const status = connections.store.get(id)?.status;
    const isOpen = status?.phase === "connected";
    return {
      value: id,
      label: settings.name,
      description: isOpen ? `${status.settings.url}, connected` : settings.url,
      isOpen,
    };
  });
  options.sort((a, b) => Number(b.isOpen) - Number(a.isOpen));
  return (
    profile ?? choose(title, options, "There is no connection yet. Make one with WeirMQ: New Connection.")
  );
}

function asText(option: Option): Option {
  return { ...option, label: sanitize(option.label), description: sanitize(option.description ?? "") };
}
