/** One entry in the list of connections: it carries out actions, and keeps the status that views show. */

import type { IConnackPacket } from "mqtt-packet";
import { Burst } from "./burst";
import { Inbox } from "./inbox";
import type {
  Action,
  Draft,
  Filter,
  Message,
  Outcome,
  Settings,
  Status,
  Subscription,
  Update,
} from "./model";
import { randomHex } from "./model";
import { limitsOf, publishPacket, subscribePacket, toMessage } from "./packets";
import { toBytes, toHex } from "./payload";
import { failure, mistake } from "./reasons";
import { Session } from "./session";
import type { Dialer } from "./transport";

const RESPONSE_MS = 10_000;
const NOT_CONNECTED = "Connect first.";

export class Connection {
  readonly #dial: Dialer;
  readonly #status: Status;
  #inbox = new Inbox();
  #isFresh = false;
  #session?: Session;
  #burst?: Burst;
  #request?: { correlation: string; sent: number; timer: ReturnType<typeof setTimeout> };

  constructor(settings: Settings, dial: Dialer) {
    this.#dial = dial;
    const counts = { received: 0, sent: 0, ackDelay: 0, unacknowledged: 0, hasMoreTopics: false };
    this.#status = { settings, phase: "closed", clientId: "", limits: [], subscriptions: [], ...counts };
  }

  act(action: Action): void {
    switch (action.do) {
      case "connect":
        return this.#connect(action.settings, action.subscriptions);
      case "disconnect":
        return this.#session?.leave({ normally: 0x00, "with will": 0x04, abruptly: undefined }[action.how]);
      case "remove":
        return this.#session?.leave(0x00);
      case "subscribe":
        return this.#subscribe(action.filter);
      case "unsubscribe":
        return this.#unsubscribe(action.filter);
      case "publish":
        return this.#publish(action.draft);
      case "request":
        return this.#ask(action.draft);
      case "burst":
        return this.#startBurst(action.draft, action.count, action.rate);
      case "stop burst":
        return this.#burst?.stop();
      case "delay acks":
        this.#status.ackDelay = action.milliseconds;
        return this.#session?.acks.setDelay(action.milliseconds);
      case "clear":
        this.#inbox = new Inbox();
        this.#isFresh = true;
    }
  }

  /** Its status now, and what has arrived since this was last called. */
  take(): Omit<Update, "id"> {
    const status = structuredClone({
      ...this.#status,
      burst: this.#burst?.progress,
      sent: this.#status.sent + (this.#burst?.progress.sent ?? 0),
      unacknowledged: this.#session?.acks.owed ?? 0,
      hasMoreTopics: this.#inbox.hasMoreTopics,
    });
    const isFresh = this.#isFresh;
    this.#isFresh = false;
    return { status, isFresh, ...this.#inbox.take() };
  }

  #connect(settings: Settings, subscriptions?: Filter[]): void {
    const status = this.#status;
    this.#session?.leave(0x00);
    // A refused one may have been the very reason that the connection ended.
    status.subscriptions =
      subscriptions ?? status.subscriptions.filter(({ outcome }) => outcome?.ok !== false);
    Object.assign(status, { settings, phase: "connecting", clientId: settings.clientId, limits: [] });
    status.connack = status.ending = undefined;
    try {
      this.#session = new Session(settings, this.#dial, {
        answered: (outcome, connack) => this.#answered(outcome, connack),
        message: (packet) => this.#received(toMessage(packet, ++status.received)),
        closed: (outcome) => this.#closed(outcome),
      });
      this.#session.acks.setDelay(status.ackDelay);
    } catch (error) {
      this.#closed({ ...mistake(error), name: "Not connected" });
    }
  }

  #answered(outcome: Outcome, connack: IConnackPacket): void {
    const status = this.#status;
    status.connack = outcome;
    if (!outcome.ok) return;
    status.phase = "connected";
    status.limits = limitsOf(connack, status.settings);
    status.clientId = connack.properties?.assignedClientIdentifier ?? status.clientId;
    const missing = status.subscriptions.filter(({ outcome }) => !(connack.sessionPresent && outcome));
    missing.forEach((filter) => this.#subscribe(filter));
  }

  #closed(outcome?: Outcome): void {
    Object.assign(this.#status, { phase: "closed", ending: outcome });
    this.#session = undefined;
    this.#burst?.stop();
    this.#endRequest({ failure: failure("The connection ended before a response") });
  }

  #received(message: Message): void {
    this.#inbox.add(message);
    const request = this.#request;
    if (!request || message.topic !== this.#status.request?.responseTopic) return;
    if (toHex(message.correlationData ?? new Uint8Array()) === request.correlation) {
      this.#endRequest({ response: message, milliseconds: performance.now() - request.sent });
    }
  }

  #connected(): Session {
    if (!this.#session || this.#status.phase !== "connected") throw new Error(NOT_CONNECTED);
    return this.#session;
  }

  #subscribe(filter: Filter): void {
    const entry: Subscription = { ...filter, outcome: undefined };
    const all = this.#status.subscriptions;
    const place = all.findIndex((other) => other.filter === filter.filter);
    all[place < 0 ? all.length : place] = entry;
    try {
      this.#connected().send(subscribePacket(filter), (outcome) => (entry.outcome = outcome));
    } catch (error) {
      entry.outcome = mistake(error);
    }
  }

  #unsubscribe(filter: string): void {
    const status = this.#status;
    const forget = () =>
      (status.subscriptions = status.subscriptions.filter((other) => other.filter !== filter));
    const wasRefused = status.subscriptions.some(
      (other) => other.filter === filter && other.outcome?.ok === false,
    );
    if (wasRefused || status.phase !== "connected") return void forget();
    this.#connected().send({ cmd: "unsubscribe", unsubscriptions: [filter] }, (outcome) => {
      status.unsubscribed = { filter, outcome };
      if (outcome.ok) forget();
    });
  }

  #publish(draft: Draft, refused?: (outcome: Outcome) => void): void {
    const entry: Status["published"] = { topic: draft.topic, time: Date.now() };
    const done = (outcome: Outcome) => {
      entry.outcome = outcome;
      if (!outcome.ok) refused?.(outcome);
    };
    this.#status.published = entry;
    try {
      this.#connected().send(publishPacket(draft), done);
      this.#status.sent++;
    } catch (error) {
      done(mistake(error));
    }
  }

  #startBurst(draft: Draft, count: number, rate?: number): void {
    this.#burst?.stop();
    this.#status.sent += this.#burst?.progress.sent ?? 0;
    this.#burst = this.#status.published = undefined;
    try {
      this.#burst = new Burst(this.#connected(), draft, count, rate);
    } catch (error) {
      this.#status.published = { topic: draft.topic, time: Date.now(), outcome: mistake(error) };
    }
  }

  /** Subscribes to a response topic if need be, publishes, and waits for the same correlation data. */
  #ask(draft: Draft): void {
    const status = this.#status;
    const responseTopic = draft.responseTopic || status.request?.responseTopic || `responses/${randomHex(4)}`;
    const request = { ...draft, responseTopic, correlationData: draft.correlationData || randomHex(4) };
    this.#endRequest({});
    status.request = { responseTopic };
    try {
      const correlation = toHex(toBytes(request.correlationData, request.correlationEncoding ?? "text"));
      const silence = failure(
        "No response in 10 s",
        "A responder must publish on the response topic, with the same correlation data.",
      );
      const timer = setTimeout(() => this.#endRequest({ failure: silence }), RESPONSE_MS);
      this.#request = { correlation, sent: performance.now(), timer };
    } catch (error) {
      status.request.failure = mistake(error);
      return;
    }
    if (!status.subscriptions.some(({ filter, outcome }) => filter === responseTopic && outcome?.ok)) {
      this.#subscribe({ filter: responseTopic, qos: draft.qos });
    }
    this.#publish(request, () => this.#endRequest({ failure: failure("The request was not published") }));
  }

  #endRequest(result: Partial<NonNullable<Status["request"]>>): void {
    if (!this.#request) return;
    clearTimeout(this.#request.timer);
    this.#request = undefined;
    Object.assign(this.#status.request ?? {}, result);
  }
}
