/** The commands on profiles and their connections. */

import { env, window } from "vscode";
import { newProfile } from "../connections";
import { sanitize } from "../notify";
import { type Command, orCancel, chooseProfile } from "./context";

export const connectionCommands: Record<string, Command> = {
  newConnection({ panels }) {
    const profile = newProfile({ name: "Local broker", url: "mqtt://127.0.0.1:1883" });
    panels.show(profile.id).page.send({ type: "edit", profile });
  },

  async open(context, target) {
    const { page } = context.panels.show(await chooseProfile(context, target, "Open"));
    if (target.topic !== undefined) page.send({ type: "topic", topic: target.topic });
  },

  async connect(context, target) {
    const id = await chooseProfile(context, target, "Connect");
    context.panels.show(id);
    if ((context.connections.store.get(id)?.status.phase ?? "closed") === "closed")
      await context.connections.connect(id);
  },

  async disconnect(context, target) {
    await context.connections.dispatch(await chooseProfile(context, target, "Disconnect"), {
      type: "disconnect",
      how: "normally",
    });
  },

  async edit(context, target) {
    await context.panels.show(await chooseProfile(context, target, "Edit")).edit();
  },

  async delete(context, target) {
    const id = await chooseProfile(context, target, "Delete");
    const { settings, credential } = orCancel(context.connections.profiles.get(id));
    const deleteOnly = "Delete";
    const deleteAndRevoke = "Delete and Revoke";
    const detail = credential && `Its credential ${credential.username} can be revoked with it.`;
    const question = `Delete the connection ${sanitize(settings.name)}?`;
    const verbs = credential ? [deleteAndRevoke, deleteOnly] : [deleteOnly];
    const verb = orCancel(await window.showWarningMessage(question, { modal: true, detail }, ...verbs));
    if (credential && verb === deleteAndRevoke) await context.servers.revoke(credential);
    context.panels.close(id);
    await context.connections.delete(id);
  },

  async unsubscribe(context, { profile, topic }) {
    await context.connections.dispatch(orCancel(profile), { type: "unsubscribe", filter: orCancel(topic) });
    // Open the panel, which shows the UNSUBACK's reason code.
    context.panels.show(orCancel(profile));
  },

  copyTopic: (_, { topic }) => env.clipboard.writeText(orCancel(topic)),
};
