/** The commands that use a WeirMQ server's API. */

import { humanize } from "@weirmq/client/format";
import { InputBoxValidationSeverity, ProgressLocation, window } from "vscode";
import { showFindings } from "../panels/findings";
import type { Broker } from "../servers";
import type { CommandTarget } from "../trees/item";
import { type Command, type CommandContext, orCancel, choose, search } from "./context";

const INPUT_OPTIONS = { title: "Add a WeirMQ server", ignoreFocusOut: true };

export const serverCommands: Record<string, Command> = {
  async addServer({ servers }) {
    const address = await window.showInputBox({
      ...INPUT_OPTIONS,
      prompt: "The address of its portal.",
      value: "http://127.0.0.1:8080",
      validateInput: checkAddress,
    });
    const server = new URL(orCancel(address).trim()).origin;
    const token = await window.showInputBox({
      ...INPUT_OPTIONS,
      prompt: "An API token. Make one on your account's page in the portal.",
      password: true,
      validateInput: (text) => (/^[ -~]+$/.test(text.trim()) ? undefined : "Paste the token alone."),
    });
    const added = servers.add(server, orCancel(token).trim());
    await window.withProgress(
      { location: ProgressLocation.Window, title: "Checking the token" },
      () => added,
    );
  },

  async removeServer(context, target) {
    const server = await chooseServer(context, target);
    orCancel(await window.showWarningMessage(`Forget ${server} and its token?`, { modal: true }, "Forget"));
    await context.servers.saved.delete(server);
  },

  refresh({ servers, serverItems }) {
    servers.retryRefusedTokens();
    serverItems.refresh();
  },

  async connectToBroker(context, target) {
    const profile = await context.servers.makeProfile(await chooseBroker(context, target));
    await context.connections.save(profile);
    context.panels.show(profile.id);
    await context.connections.connect(profile.id);
  },

  async showFindings(context, target) {
    const broker = await chooseBroker(context, target);
    const find = async (text: string) =>
      (await context.servers.clients(broker, text)).items.map(({ client_id: value, findings }) => ({
        value,
        label: value,
        description: findings.map(({ code }) => humanize(code)).join(", "),
      }));
    showFindings(context.root, context.servers, broker, target.client ?? (await search("Client id", find)));
  },
};

function checkAddress(text: string) {
  const url = /^https?:\/\//i.test(text.trim()) && URL.canParse(text) ? new URL(text) : undefined;
  if (!url) return "Give an address that begins with https:// or http://.";
  const isPrivate = url.protocol === "https:" || /^(localhost|127\.[\d.]+|\[::1])$/.test(url.hostname);
  const message = "Without https://, the token crosses the network in the clear.";
  return isPrivate ? undefined : { message, severity: InputBoxValidationSeverity.Warning };
}

async function chooseServer({ servers }: CommandContext, { server }: CommandTarget): Promise<string> {
  const options = servers.saved.all().map(({ id }) => ({ value: id, label: id }));
  return server ?? choose("Server", options, "There is no server yet. Add one with WeirMQ: Add Server.");
}

async function chooseBroker(context: CommandContext, target: CommandTarget): Promise<Broker> {
  const server = await chooseServer(context, target);
  const find = async (text: string) =>
    (await context.servers.brokers(server, text)).items.map(({ name, plan }) => ({
      value: name,
      label: name,
      description: plan,
    }));
  return { server, broker: target.broker ?? (await search("Broker", find)) };
}
