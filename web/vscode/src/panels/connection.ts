/** The panel of one connection. */

import { EMPTY_DRAFT } from "@weirmq/client/model";
import { isText, toHex, toText } from "@weirmq/client/payload";
import { type Place, catchUp } from "@weirmq/client/store";
import { Disposable, type Uri, window } from "vscode";
import type { Connections } from "../connections";
import { readFile, readSelection } from "../editor";
import type { FromPage } from "../model";
import { Page } from "./panel";

/** More would make the payload's field slow to type in. */
const MAX_FILL_BYTES = 256 << 10;
/** After an update, the page rests for this many times as long as that took. */
const REST = 2;
const MAX_REST_MS = 2000;

export class ConnectionPanel {
  readonly page: Page;
  readonly #id: string;
  readonly #connections: Connections;
  #place?: Place;
  #isStale = false;
  /** Set while the page is busy with an update, or resting. */
  #sentAt?: number = 0;

  constructor(root: Uri, connections: Connections, id: string) {
    this.#id = id;
    this.#connections = connections;
    this.page = new Page(root, "New connection", (letter) => this.#handle(letter));
    let seen: unknown[] = [];
    const notice = () => {
      const now = [connections.store.get(id), connections.profiles.get(id)];
      this.#isStale ||= now.some((part, index) => part !== seen[index]);
      seen = now;
      this.#update();
    };
    this.page.own(connections.onChange(notice), this.page.panel.onDidChangeViewState(notice));
  }

  async edit(): Promise<void> {
    this.page.send({ is: "edit", profile: await this.#connections.withSecrets(this.#id) });
  }

  /** One update is under way at most, so a flood cannot pile up in the editor's window. */
  #update(): void {
    if (!this.#isStale || this.#sentAt !== undefined || !this.page.isVisible) return;
    const [shown, profile] = [
      this.#connections.store.get(this.#id),
      this.#connections.profiles.get(this.#id),
    ];
    const [update, place] = shown ? catchUp(shown, this.#place) : [];
    [this.#place, this.#isStale, this.#sentAt] = [place, false, performance.now()];
    if (profile) this.page.panel.title = profile.settings.name;
    this.page.send({ is: "state", profile, update });
  }

  #resume(): void {
    this.#sentAt = undefined;
    this.#update();
  }

  async #handle(letter: FromPage): Promise<void> {
    const [id, connections] = [this.#id, this.#connections];
    switch (letter.is) {
      case "ready": {
        const composition = connections.compositions.get(id);
        if (composition) this.page.send({ is: "compose", composition });
        [this.#place, this.#isStale] = [undefined, true];
        return this.#resume();
      }
      case "seen": {
        const rest = Math.min(REST * (performance.now() - (this.#sentAt ?? 0)), MAX_REST_MS);
        return void setTimeout(() => this.#resume(), rest);
      }
      case "act":
        return connections.act(id, letter.action);
      case "connect":
        return connections.connect(id);
      case "edit":
        return this.edit();
      case "cancel":
        return void (connections.profiles.get(id) ?? this.page.panel.dispose());
      case "save":
        await connections.save({ ...letter.profile, id });
        this.page.send({ is: "saved" });
        return letter.connects ? connections.connect(id) : undefined;
      case "browse": {
        const [file] = (await window.showOpenDialog()) ?? [];
        return file && this.page.send({ is: "file", field: letter.field, path: file.fsPath });
      }
      case "compose":
        return void connections.compositions.set(id, letter.composition);
      case "fill":
        return this.#fill(letter.from);
    }
  }

  async #fill(from: "selection" | "file"): Promise<void> {
    const read = async () => (from === "file" ? readFile : readSelection)(MAX_FILL_BYTES);
    const bytes = await read().catch((error: Error) => {
      if (error instanceof RangeError)
        error.message += " The commands Publish File and Publish Selection take more.";
      throw error;
    });
    const { mode, draft } = this.#connections.compositions.get(this.#id) ?? {
      mode: "publish",
      draft: EMPTY_DRAFT,
    };
    const payload = isText(bytes)
      ? ({ payload: toText(bytes), encoding: "text" } as const)
      : ({ payload: toHex(bytes), encoding: "hex" } as const);
    const composition = { mode, draft: { ...draft, ...payload } };
    this.#connections.compositions.set(this.#id, composition);
    this.page.send({ is: "compose", composition });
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
    open?.page.panel.reveal();
    if (open) return open;
    const made = this.#make(id);
    made.page.own(new Disposable(() => this.#open.delete(id)));
    this.#open.set(id, made);
    return made;
  }

  close(id: string): void {
    this.#open.get(id)?.page.panel.dispose();
  }
}
