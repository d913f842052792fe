import { CancellationError, type ExtensionContext, Uri, commands } from "vscode";
import { connectionCommands } from "./commands/connections";
import type { Command, CommandContext } from "./commands/context";
import { publishCommands } from "./commands/publish";
import { serverCommands } from "./commands/servers";
import { Connections } from "./connections";
import { followEditors } from "./editor";
import { showError } from "./notify";
import { ConnectionPanels } from "./panels/connection";
import { Servers } from "./servers";
import { connectionView } from "./trees/connections";
import type { Item } from "./trees/item";
import { serverItems, serverView } from "./trees/servers";

/** A second click within this time belongs to a double click. */
const DOUBLE_CLICK_MS = 500;
/** The commands that make something, and so must not run twice for a double click. */
const CREATING = ["newConnection", "connect", "connectToBroker"];

export function activate(context: ExtensionContext): void {
  const root = context.extensionUri;
  const connections = new Connections(context);
  const servers = new Servers(context);
  const panels = new ConnectionPanels(root, connections);
  const commandContext: CommandContext = {
    root,
    connections,
    panels,
    servers,
    serverItems: serverItems(servers),
  };
  const running = new Set<string>();
  const register = ([name, command]: [string, Command]) =>
    commands.registerCommand(`weirmq.${name}`, async (from?: Partial<Item> | Uri) => {
      const target = from instanceof Uri ? { file: from } : (from?.target ?? {});
      const key = JSON.stringify([name, target]);
      if (running.has(key)) return;
      if (CREATING.includes(name)) running.add(key);
      const clickEnds = performance.now() + DOUBLE_CLICK_MS;
      try {
        await command(commandContext, target);
      } catch (error) {
        if (!(error instanceof CancellationError)) showError(error);
      }
      setTimeout(() => running.delete(key), Math.max(0, clickEnds - performance.now()));
    });
  context.subscriptions.push(
    connections,
    followEditors(),
    connectionView(connections),
    serverView(commandContext.serverItems),
    servers.saved.onChange(() => commandContext.serverItems.refresh()),
    ...Object.entries({ ...connectionCommands, ...publishCommands, ...serverCommands }).map(register),
  );
}
