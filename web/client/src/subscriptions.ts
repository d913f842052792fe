/** Keeps the subscriptions that the user wants apart from those that the server holds, and makes the two agree. */

import type { Outcome, Subscription, SubscriptionRequest } from "./model";
import { subscribePacket } from "./packets";
import { notSent } from "./reasons";
import type { Done, Session } from "./session";

interface Entry {
  request: SubscriptionRequest;
  isWanted: boolean;
  /** A request is waiting for its response on it. */
  isBorrowed: boolean;
  /** The server's session has it, or would if a SUBSCRIBE without an answer has arrived. */
  mayBeHeld: boolean;
  /** Its latest packet, until that is answered. Only that answer says what the server holds. */
  awaited?: { isUnsubscribe: boolean };
  /** Of its last SUBSCRIBE. A grant is forgotten when the connection ends. */
  outcome?: Outcome;
}

export class SubscriptionList {
  readonly #entries = new Map<string, Entry>();
  #session?: Session;
  #lastRemoval?: { filter: string; outcome: Outcome };

  get lastRemoval(): { filter: string; outcome: Outcome } | undefined {
    return this.#lastRemoval;
  }

  list(): Subscription[] {
    return Array.from(this.#entries.values(), ({ request, outcome, isWanted, isBorrowed }) => {
      const unwanted = isBorrowed ? "response" : "removed";
      return { ...request, outcome, purpose: isWanted ? "wanted" : unwanted };
    });
  }

  add(request: SubscriptionRequest): void {
    const entry = this.#entry(request);
    Object.assign(entry, { request, isWanted: true });
    this.#subscribe(entry);
  }

  remove(filter: string): void {
    const entry = this.#entries.get(filter);
    if (!entry) return;
    entry.isWanted = false;
    this.#removeIfUnused(entry);
  }

  /** Replaces what is wanted, while there is no connection. */
  replace(requests: SubscriptionRequest[]): void {
    for (const filter of this.#entries.keys()) {
      if (requests.every((request) => request.filter !== filter)) this.remove(filter);
    }
    requests.forEach((request) => this.add(request));
  }

  /** Takes the lists of an earlier page, while there is no connection. */
  restore(wanted: SubscriptionRequest[], removed: SubscriptionRequest[], isSessionKept: boolean): void {
    for (const request of [...wanted, ...removed]) this.#entry(request).mayBeHeld = isSessionKept;
    this.replace(wanted);
  }

  /** Subscribes until {@link release}, unless the user has that subscription already. */
  borrow(request: SubscriptionRequest, done: Done): void {
    const entry = this.#entry(request);
    entry.isBorrowed = true;
    if (entry.isWanted && entry.outcome?.ok) done(entry.outcome);
    else this.#subscribe(entry, done);
  }

  release(filter: string): void {
    const entry = this.#entries.get(filter);
    if (!entry) return;
    entry.isBorrowed = false;
    this.#removeIfUnused(entry);
  }

  /** Even a resumed session gets every SUBSCRIBE again, because its rules or another client may have changed it. */
  handleConnected(session: Session, isSameSession: boolean): void {
    this.#session = session;
    this.#lastRemoval = undefined;
    for (const entry of this.#entries.values()) {
      entry.mayBeHeld &&= isSameSession;
      if (entry.isWanted) this.#subscribe(entry);
      else this.#removeIfUnused(entry);
    }
  }

  handleClosed(isSessionKept: boolean): void {
    this.#session = undefined;
    for (const entry of this.#entries.values()) {
      entry.mayBeHeld &&= isSessionKept;
      if (entry.outcome?.ok) entry.outcome = undefined;
      this.#removeIfUnused(entry);
    }
  }

  #entry(request: SubscriptionRequest): Entry {
    const blank = { request, isWanted: false, isBorrowed: false, mayBeHeld: false };
    const entry = this.#entries.get(request.filter) ?? blank;
    this.#entries.set(request.filter, entry);
    return entry;
  }

  #subscribe(entry: Entry, done?: Done): void {
    entry.outcome = undefined;
    if (!this.#session) return;
    const wasHeld = entry.mayBeHeld;
    const packet = { isUnsubscribe: false };
    const finish = (outcome: Outcome) => {
      if (entry.awaited === packet) {
        entry.awaited = undefined;
        entry.outcome = outcome;
        entry.mayBeHeld = wasHeld || outcome.ok || !!outcome.isUnanswered;
      }
      done?.(outcome);
    };
    entry.awaited = packet;
    entry.mayBeHeld = true;
    try {
      this.#session.send(subscribePacket(entry.request), finish);
    } catch (error) {
      finish(notSent(error));
    }
  }

  #removeIfUnused(entry: Entry): void {
    const { filter } = entry.request;
    if (entry.isWanted || entry.isBorrowed || entry.awaited?.isUnsubscribe) return;
    if (!entry.mayBeHeld) return void this.#entries.delete(filter);
    if (!this.#session?.isOpen) return;
    const packet = { isUnsubscribe: true };
    entry.awaited = packet;
    this.#session.send({ cmd: "unsubscribe", unsubscriptions: [filter] }, (outcome) => {
      if (entry.awaited !== packet) return;
      entry.awaited = undefined;
      if (!outcome.ok || !entry.request.isForResponse) this.#lastRemoval = { filter, outcome };
      if (outcome.ok) this.#entries.delete(filter);
    });
  }
}
