/** The panel of one connection. */

import { changedFields } from "@weirmq/client/changes";
import { EMPTY_DRAFT } from "@weirmq/client/model";
import { isText, toHex, toText } from "@weirmq/client/payload";
import { type SyncCursor, updateSince } from "@weirmq/client/store";
import { Disposable, type Uri, window } from "vscode";
import type { Connections } from "../connections";
import { readFile, readSelection } from "../editor";
import type { PageMessage, Profile } from "../model";
import { Panel } from "./panel";

/** More would make the payload's field slow to type in. */
const MAX_FILL_BYTES = 256 << 10;
/** After an update, wait this many times as long as the page took to render it. */
const PAUSE_FACTOR = 2;
const MAX_PAUSE_MS = 2000;
const CHANGED_ELSEWHERE =
  "Another window has changed these settings, so nothing was saved. The form now shows them with your own changes. Check them, and save again.";

export class ConnectionPanel {
  readonly page: Panel;
  readonly #id: string;
  readonly #connections: Connections;
  /** The saved profile that the settings form started from. */
  #editBase?: Profile;
  #isSaving = false;
  #cursor?: SyncCursor;
  #isStale = false;
  /** Set until the page has acknowledged the last update and the pause after it is over. */
  #sentAt?: number = 0;

  constructor(root: Uri, connections: Connections, id: string) {
    this.#id = id;
    this.#connections = connections;
    this.page = new Panel(root, "New connection", (message) => this.#handle(message));
    let seen: unknown[] = [];
    const onChange = () => {
      const now = [connections.store.get(id), connections.profiles.get(id)];
      this.#isStale ||= now.some((part, index) => part !== seen[index]);
      seen = now;
      this.#update();
    };
    this.page.own(connections.onChange(onChange), this.page.panel.onDidChangeViewState(onChange));
  }

  async edit(): Promise<void> {
    this.#editBase = await this.#connections.withSecrets(this.#id);
    this.page.send({ type: "edit", profile: this.#editBase });
  }

  async #save(edited: Profile, connects: boolean): Promise<void> {
    const base = this.#editBase;
    const latest = base && (await this.#connections.withSecrets(this.#id));
    if (base && latest && latest.revision !== base.revision) {
      const settings = { ...latest.settings, ...changedFields(base.settings, edited.settings) };
      const tls = { ...latest.tls, ...changedFields(base.tls, edited.tls) };
      this.#editBase = latest;
      return this.page.send({
        type: "edit",
        profile: { ...latest, settings, tls },
        notice: CHANGED_ELSEWHERE,
      });
    }
    await this.#connections.save({ ...edited, id: this.#id });
    this.page.send({ type: "saved" });
    if (connects) await this.#connections.connect(this.#id);
  }

  /** At most one update is in flight, so a flood cannot pile up in the editor's window. */
  #update(): void {
    if (!this.#isStale || this.#sentAt !== undefined || !this.page.isVisible) return;
    const connection = this.#connections.store.get(this.#id);
    const profile = this.#connections.profiles.get(this.#id);
    const [update, cursor] = connection ? updateSince(connection, this.#cursor) : [];
    this.#cursor = cursor;
    this.#isStale = false;
    this.#sentAt = performance.now();
    if (profile) this.page.panel.title = profile.settings.name;
    this.page.send({ type: "state", profile, update, isOutdated: this.#connections.isOutdated(this.#id) });
  }

  #resume(): void {
    this.#sentAt = undefined;
    this.#update();
  }

  async #handle(message: PageMessage): Promise<void> {
    const id = this.#id;
    const connections = this.#connections;
    switch (message.type) {
      case "ready": {
        const form = connections.publishForms.get(id);
        if (form) this.page.send({ type: "compose", form });
        this.#cursor = undefined;
        this.#isStale = true;
        return this.#resume();
      }
      case "seen": {
        const pauseMs = Math.min(PAUSE_FACTOR * (performance.now() - (this.#sentAt ?? 0)), MAX_PAUSE_MS);
        setTimeout(() => this.#resume(), pauseMs);
        return;
      }
      case "act":
        return connections.dispatch(id, message.action);
      case "connect":
        return connections.connect(id);
      case "edit":
        return this.edit();
      case "cancel":
        // A connection that was never saved has nothing else to show.
        if (!connections.profiles.get(id)) this.page.panel.dispose();
        return;
      case "save":
        if (this.#isSaving) return;
        this.#isSaving = true;
        return this.#save(message.profile, message.connects).finally(() => (this.#isSaving = false));
      case "browse": {
        const [file] = (await window.showOpenDialog()) ?? [];
        return file && this.page.send({ type: "file", field: message.field, path: file.fsPath });
      }
      case "compose":
        connections.publishForms.set(id, message.form);
        return;
      case "fill":
        return this.#fill(message.from);
    }
  }

  async #fill(from: "selection" | "file"): Promise<void> {
    const read = async () => (from === "file" ? readFile(MAX_FILL_BYTES) : readSelection(MAX_FILL_BYTES));
    const bytes = await read().catch((error: Error) => {
      if (error instanceof RangeError)
        error.message += " The commands Publish File and Publish Selection take more.";
      throw error;
    });
    const { mode, draft } = this.#connections.publishForms.get(this.#id) ?? {
      mode: "publish",
      draft: EMPTY_DRAFT,
    };
    const payload = isText(bytes)
      ? ({ payload: toText(bytes), encoding: "text" } as const)
      : ({ payload: toHex(bytes), encoding: "hex" } as const);
    const form = { mode, draft: { ...draft, ...payload } };
    this.#connections.publishForms.set(this.#id, form);
    this.page.send({ type: "compose", form });
  }
}

/** At most one for each connection. */
export class ConnectionPanels {
  readonly #open = new Map<string, ConnectionPanel>();
  readonly #make: (id: string) => ConnectionPanel;

  constructor(root: Uri, connections: Connections) {
    this.#make = (id) => new ConnectionPanel(root, connections, id);
  }

  show(id: string): ConnectionPanel {
    const open = this.#open.get(id);
    if (open) {
      open.page.panel.reveal();
      return open;
    }
    const made = this.#make(id);
    made.page.own(new Disposable(() => this.#open.delete(id)));
    this.#open.set(id, made);
    return made;
  }

  close(id: string): void {
    this.#open.get(id)?.page.panel.dispose();
  }
}
