/** The commands that use a WeirMQ server's API. */

import { words } from "@weirmq/client/format";
import { InputBoxValidationSeverity, ProgressLocation, window } from "vscode";
import { showFindings } from "../panels/findings";
import type { Broker } from "../servers";
import type { Subject } from "../trees/item";
import { type Command, type Parts, answered, choose, search } from "./context";

const ASKING = { title: "Add a WeirMQ server", ignoreFocusOut: true };

export const serverCommands: Record<string, Command> = {
  async addServer({ servers }) {
    const address = await window.showInputBox({
      ...ASKING,
      prompt: "The address of its portal.",
      value: "http://127.0.0.1:8080",
      validateInput: checkAddress,
    });
    const server = new URL(answered(address).trim()).origin;
    const token = await window.showInputBox({
      ...ASKING,
      prompt: "An API token. Make one on your account's page in the portal.",
      password: true,
      validateInput: (text) => (/^[ -~]+$/.test(text.trim()) ? undefined : "Paste the token alone."),
    });
    const added = servers.add(server, answered(token).trim());
    await window.withProgress(
      { location: ProgressLocation.Window, title: "Checking the token" },
      () => added,
    );
  },

  async removeServer(parts, subject) {
    const server = await chooseServer(parts, subject);
    answered(await window.showWarningMessage(`Forget ${server} and its token?`, { modal: true }, "Forget"));
    await parts.servers.saved.delete(server);
  },

  refresh: ({ serverItems }) => serverItems.refresh(),

  async connectToBroker(parts, subject) {
    const profile = await parts.servers.makeProfile(await chooseBroker(parts, subject));
    await parts.connections.save(profile);
    parts.panels.show(profile.id);
    await parts.connections.connect(profile.id);
  },

  async showFindings(parts, subject) {
    const place = await chooseBroker(parts, subject);
    const find = async (text: string) =>
      (await parts.servers.clients(place, text)).items.map(({ client_id: value, findings }) => ({
        value,
        label: value,
        description: findings.map(({ code }) => words(code)).join(", "),
      }));
    showFindings(parts.root, parts.servers, place, subject.client ?? (await search("Client id", find)));
  },
};

function checkAddress(text: string) {
  const url = /^https?:\/\//i.test(text.trim()) && URL.canParse(text) ? new URL(text) : undefined;
  if (!url) return "Give an address that begins with https:// or http://.";
  const isPrivate = url.protocol === "https:" || /^(localhost|127\.[\d.]+|\[::1])$/.test(url.hostname);
  const message = "Without https://, the token crosses the network in the clear.";
  return isPrivate ? undefined : { message, severity: InputBoxValidationSeverity.Warning };
}

async function chooseServer({ servers }: Parts, { server }: Subject): Promise<string> {
  const options = servers.saved.all().map(({ id }) => ({ value: id, label: id }));
  return server ?? choose("Server", options, "There is no server yet. Add one with WeirMQ: Add Server.");
}

async function chooseBroker(parts: Parts, subject: Subject): Promise<Broker> {
  const server = await chooseServer(parts, subject);
  const find = async (text: string) =>
    (await parts.servers.brokers(server, text)).items.map(({ name, plan }) => ({
      value: name,
      label: name,
      description: plan,
    }));
  return { server, broker: subject.broker ?? (await search("Broker", find)) };
}
