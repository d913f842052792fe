/** Runs the connections, and reports on each a few times a second however many messages arrive. */

import { Connection } from "./connection";
import type { Action, Update } from "./model";
import type { Dialer } from "./transport";

const REPORT_MS = 100;

export class Hub {
  readonly #report: (update: Update) => void;
  readonly #dialer: (id: string) => Dialer;
  readonly #entries = new Map<string, { connection: Connection; reported: string }>();
  #timer?: ReturnType<typeof setInterval>;

  constructor(dialer: (id: string) => Dialer, report: (update: Update) => void) {
    this.#dialer = dialer;
    this.#report = report;
  }

  act(id: string, action: Action): void {
    if (action.do === "connect" && !this.#entries.has(id)) {
      this.#entries.set(id, { connection: new Connection(action.settings, this.#dialer(id)), reported: "" });
    }
    this.#entries.get(id)?.connection.act(action);
    if (action.do === "remove" && this.#entries.delete(id)) this.#report({ id });
    this.#reportAll();
    clearInterval(this.#timer);
    if (this.#entries.size > 0) this.#timer = setInterval(() => this.#reportAll(), REPORT_MS);
  }

  removeAll(): void {
    for (const id of this.#entries.keys()) this.act(id, { do: "remove" });
  }

  #reportAll(): void {
    for (const [id, entry] of this.#entries) {
      const update = entry.connection.take();
      // A new message shows in the counts, and a response in its time.
      const summary = JSON.stringify(update.status, (key, value: unknown) =>
        key === "response" ? null : value,
      );
      if (summary !== entry.reported || update.isFresh) this.#report({ id, ...update });
      entry.reported = summary;
    }
  }
}
