/** The commands on profiles and their connections. */

import { env, window } from "vscode";
import { newProfile } from "../connections";
import { plain } from "../notify";
import { type Command, answered, chooseProfile } from "./context";

export const connectionCommands: Record<string, Command> = {
  newConnection({ panels }) {
    const profile = newProfile({ name: "Local broker", url: "mqtt://127.0.0.1:1883" });
    panels.show(profile.id).page.send({ is: "edit", profile });
  },

  async open(parts, subject) {
    const { page } = parts.panels.show(await chooseProfile(parts, subject, "Open"));
    if (subject.topic !== undefined) page.send({ is: "topic", topic: subject.topic });
  },

  async connect(parts, subject) {
    const id = await chooseProfile(parts, subject, "Connect");
    parts.panels.show(id);
    if ((parts.connections.store.get(id)?.status.phase ?? "closed") === "closed")
      await parts.connections.connect(id);
  },

  async disconnect(parts, subject) {
    parts.connections.act(await chooseProfile(parts, subject, "Disconnect"), {
      do: "disconnect",
      how: "normally",
    });
  },

  async edit(parts, subject) {
    await parts.panels.show(await chooseProfile(parts, subject, "Edit")).edit();
  },

  async delete(parts, subject) {
    const id = await chooseProfile(parts, subject, "Delete");
    const { settings, credential } = answered(parts.connections.profiles.get(id));
    const [keeps, revokes] = ["Delete", "Delete and Revoke"];
    const detail = credential && `Its credential ${credential.username} can be revoked with it.`;
    const question = `Delete the connection ${plain(settings.name)}?`;
    const verbs = credential ? [revokes, keeps] : [keeps];
    const verb = answered(await window.showWarningMessage(question, { modal: true, detail }, ...verbs));
    if (credential && verb === revokes) await parts.servers.revoke(credential);
    parts.panels.close(id);
    await parts.connections.delete(id);
  },

  unsubscribe(parts, { profile, topic }) {
    parts.connections.act(answered(profile), { do: "unsubscribe", filter: answered(topic) });
    // The UNSUBACK's code is shown there.
    parts.panels.show(answered(profile));
  },

  copyTopic: (_, { topic }) => env.clipboard.writeText(answered(topic)),
};
