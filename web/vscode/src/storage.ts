/** A persistent list. Each entry's secrets are in the editor's secret storage, and none of it is in settings. */

import { Disposable, EventEmitter, type ExtensionContext } from "vscode";

/** The editor updates the storage when another window writes to it, but has no event for that. */
const POLL_MS = 1000;

export class SavedList<Entry extends { id: string }, Secrets> {
  readonly #changes = new EventEmitter<void>();
  readonly onChange = this.#changes.event;
  readonly #context: ExtensionContext;
  readonly #name: string;
  #lastSeen: string;

  constructor(context: ExtensionContext, name: string) {
    this.#context = context;
    this.#name = name;
    this.#lastSeen = JSON.stringify(this.all());
    const timer = setInterval(
      () => JSON.stringify(this.all()) !== this.#lastSeen && this.#announce(),
      POLL_MS,
    );
    context.subscriptions.push(new Disposable(() => clearInterval(timer)));
  }

  all(): Entry[] {
    return this.#context.globalState.get(this.#name, []);
  }

  get(id: string): Entry | undefined {
    return this.all().find((entry) => entry.id === id);
  }

  async secrets(id: string): Promise<Partial<Secrets>> {
    return JSON.parse((await this.#context.secrets.get(`${this.#name}/${id}`)) ?? "{}") as Partial<Secrets>;
  }

  /** Without `secrets`, the stored secrets are kept. */
  async put(entry: Entry, secrets?: Secrets): Promise<void> {
    if (secrets) await this.#context.secrets.store(`${this.#name}/${entry.id}`, JSON.stringify(secrets));
    const all = this.all();
    const index = all.findIndex(({ id }) => id === entry.id);
    await this.#write(index < 0 ? [...all, entry] : all.with(index, entry));
  }

  async delete(id: string): Promise<void> {
    await this.#write(this.all().filter((entry) => entry.id !== id));
    await this.#context.secrets.delete(`${this.#name}/${id}`);
  }

  async #write(all: Entry[]): Promise<void> {
    await this.#context.globalState.update(this.#name, all);
    this.#announce();
  }

  #announce(): void {
    this.#lastSeen = JSON.stringify(this.all());
    this.#changes.fire();
  }
}
