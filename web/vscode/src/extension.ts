import { CancellationError, type ExtensionContext, Uri, commands, window } from "vscode";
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
import { serverItems } from "./trees/servers";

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
  const register = ([name, command]: [string, Command]) =>
    commands.registerCommand(`weirmq.${name}`, async (from?: Partial<Item> | Uri) => {
      try {
        await command(commandContext, from instanceof Uri ? { file: from } : (from?.target ?? {}));
      } catch (error) {
        if (!(error instanceof CancellationError)) showError(error);
      }
    });
  context.subscriptions.push(
    connections,
    followEditors(),
    connectionView(connections),
    window.registerTreeDataProvider("weirmq.servers", commandContext.serverItems),
    servers.saved.onChange(() => commandContext.serverItems.refresh()),
    ...Object.entries({ ...connectionCommands, ...publishCommands, ...serverCommands }).map(register),
  );
}
