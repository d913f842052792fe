/** Publishing from an editor or the explorer. */

import { bytes as size } from "@weirmq/client/format";
import { EMPTY_DRAFT, type ConnectionStatus } from "@weirmq/client/model";
import type { Store } from "@weirmq/client/store";
import { CancellationError, ProgressLocation, window } from "vscode";
import { readFile, readSelection } from "../editor";
import { describe, sanitize } from "../notify";
import { type Command, type CommandContext, orCancel, chooseProfile } from "./context";

const MAX_BYTES = 64 << 20;

export const publishCommands: Record<string, Command> = {
  publishSelection: (context) => publish(context, readSelection(MAX_BYTES)),
  publishFile: async (context, { file }) => publish(context, await readFile(MAX_BYTES, file)),
};

/** QoS, Retain and the properties are those in the connection's panel. */
async function publish(context: CommandContext, bytes: Uint8Array): Promise<void> {
  const { connections } = context;
  const id = await chooseProfile(context, {}, `Publish ${size(bytes.length)}`);
  const { mode, draft } = connections.publishForms.get(id) ?? { mode: "publish", draft: EMPTY_DRAFT };
  if (connections.isOutdated(id) && connections.store.get(id)?.status.phase !== "closed")
    throw new Error("This connection still uses its old settings. Reconnect it in its panel first.");
  const topic = await window.showInputBox({
    title: `Publish ${size(bytes.length)} on ${sanitize(connections.profiles.get(id)?.settings.name ?? "")}`,
    prompt: `The topic. It goes at QoS ${draft.qos}${draft.retain ? ", retained" : ""}, as set in the panel.`,
    value: draft.topic,
    validateInput: (text) => (/^[^+#]+$/.test(text) ? undefined : "Give a topic without + or #."),
  });
  const form = { mode, draft: { ...draft, topic: orCancel(topic) } };
  connections.publishForms.set(id, form);
  const outcome = await window.withProgress(
    { location: ProgressLocation.Window, title: "Publishing" },
    async () => {
      if ((connections.store.get(id)?.status.phase ?? "closed") === "closed") await connections.connect(id);
      const status = await until(connections.store, id, (now) =>
        now.phase === "connecting" ? undefined : now,
      );
      if (status.phase === "closed") return orCancel(status.closeReason ?? status.connack);
      await connections.dispatch(id, { type: "publish", draft: { ...form.draft, bytes } });
      return until(connections.store, id, ({ published }) => published?.outcome);
    },
  );
  const message = sanitize(`${topic}: ${describe(outcome)}`);
  if (outcome.ok) void window.showInformationMessage(message);
  else void window.showErrorMessage(message);
}

function until<T>(store: Store, id: string, find: (status: ConnectionStatus) => T | undefined): Promise<T> {
  return new Promise((resolve, reject) => {
    const check = () => {
      const status = store.get(id)?.status;
      const found = status && find(status);
      if (status && found === undefined) return;
      stop();
      if (found === undefined) reject(new CancellationError());
      else resolve(found);
    };
    const stop = store.listen(check);
    check();
  });
}
