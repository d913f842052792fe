/** Publishing from an editor or the explorer. */

import { bytes as size } from "@weirmq/client/format";
import { EMPTY_DRAFT, type Status } from "@weirmq/client/model";
import type { Store } from "@weirmq/client/store";
import { CancellationError, ProgressLocation, window } from "vscode";
import { readFile, readSelection } from "../editor";
import { describe, plain } from "../notify";
import { type Command, type Parts, answered, chooseProfile } from "./context";

const MAX_BYTES = 64 << 20;

export const publishCommands: Record<string, Command> = {
  publishSelection: (parts) => publish(parts, readSelection(MAX_BYTES)),
  publishFile: async (parts, { file }) => publish(parts, await readFile(MAX_BYTES, file)),
};

/** QoS, Retain and the properties are those in the connection's panel. */
async function publish(parts: Parts, bytes: Uint8Array): Promise<void> {
  const { connections } = parts;
  const id = await chooseProfile(parts, {}, `Publish ${size(bytes.length)}`);
  const { mode, draft } = connections.compositions.get(id) ?? { mode: "publish", draft: EMPTY_DRAFT };
  const topic = await window.showInputBox({
    title: `Publish ${size(bytes.length)} on ${plain(connections.profiles.get(id)?.settings.name ?? "")}`,
    prompt: `The topic. It goes at QoS ${draft.qos}${draft.retain ? ", retained" : ""}, as set in the panel.`,
    value: draft.topic,
    validateInput: (text) => (/^[^+#]+$/.test(text) ? undefined : "Give a topic without + or #."),
  });
  const composition = { mode, draft: { ...draft, topic: answered(topic) } };
  connections.compositions.set(id, composition);
  const outcome = await window.withProgress(
    { location: ProgressLocation.Window, title: "Publishing" },
    async () => {
      if ((connections.store.get(id)?.status.phase ?? "closed") === "closed") await connections.connect(id);
      const status = await until(connections.store, id, (now) =>
        now.phase === "connecting" ? undefined : now,
      );
      if (status.phase === "closed") return answered(status.ending ?? status.connack);
      connections.act(id, { do: "publish", draft: { ...composition.draft, bytes } });
      return until(connections.store, id, ({ published }) => published?.outcome);
    },
  );
  void (outcome.ok ? window.showInformationMessage : window.showErrorMessage)(
    plain(`${topic}: ${describe(outcome)}`),
  );
}

function until<T>(store: Store, id: string, find: (status: Status) => T | undefined): Promise<T> {
  return new Promise((resolve, reject) => {
    const look = () => {
      const status = store.get(id)?.status;
      const found = status && find(status);
      if (status && found === undefined) return;
      stop();
      if (found === undefined) reject(new CancellationError());
      else resolve(found);
    };
    const stop = store.listen(look);
    look();
  });
}
