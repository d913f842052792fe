/** Runs the connections, and reports on each a few times a second however many messages arrive. */

import { Connection } from "./connection";
import type { Action, ConnectionUpdate } from "./model";
import type { Dialer } from "./transport";

const REPORT_MS = 100;

export class ConnectionManager {
  readonly #report: (update: ConnectionUpdate) => void;
  readonly #dialer: (id: string) => Dialer;
  readonly #entries = new Map<string, { connection: Connection; reported: string }>();
  #timer?: ReturnType<typeof setInterval>;

  constructor(dialer: (id: string) => Dialer, report: (update: ConnectionUpdate) => void) {
    this.#dialer = dialer;
    this.#report = report;
  }

  dispatch(id: string, action: Action): void {
    if ((action.type === "connect" || action.type === "restore") && !this.#entries.has(id)) {
      this.#entries.set(id, { connection: new Connection(action.settings, this.#dialer(id)), reported: "" });
    }
    this.#entries.get(id)?.connection.dispatch(action);
    if (action.type === "remove" && this.#entries.delete(id)) this.#report({ id });
    this.#reportAll();
    clearInterval(this.#timer);
    if (this.#entries.size > 0) this.#timer = setInterval(() => this.#reportAll(), REPORT_MS);
  }

  removeAll(): void {
    for (const id of this.#entries.keys()) this.dispatch(id, { type: "remove" });
  }

  #reportAll(): void {
    for (const [id, entry] of this.#entries) {
      const update = entry.connection.takeUpdate();
      // Report only changes. New messages change the counts and a response changes `milliseconds`,
      // so the response itself need not be compared.
      const summary = JSON.stringify(update.status, (key, value: unknown) =>
        key === "response" ? null : value,
      );
      if (summary !== entry.reported || update.isReset) this.#report({ id, ...update });
      entry.reported = summary;
    }
  }
}
