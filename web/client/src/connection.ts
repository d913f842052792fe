/** One entry in the list of connections: it carries out actions, and keeps the status that views show. */

import type { IConnackPacket } from "mqtt-packet";
import { Burst } from "./burst";
import { Inbox } from "./inbox";
import type {
  Action,
  MessageDraft,
  SubscriptionRequest,
  Message,
  Outcome,
  ConnectionSettings,
  ConnectionStatus,
  Subscription,
  ConnectionUpdate,
} from "./model";
import { randomHex } from "./model";
import { limitsOf, publishPacket, subscribePacket, toMessage } from "./packets";
import { toBytes, toHex } from "./payload";
import { failure, notSent } from "./reasons";
import { Session } from "./session";
import type { Dialer } from "./transport";

const RESPONSE_TIMEOUT_MS = 10_000;
const NOT_CONNECTED = "Connect first.";
/** An abrupt disconnect sends no DISCONNECT, so it has no code. */
const DISCONNECT_CODES = { normally: 0x00, "with will": 0x04, abruptly: undefined };

export class Connection {
  readonly #dial: Dialer;
  readonly #status: ConnectionStatus;
  #inbox = new Inbox();
  #isReset = false;
  #session?: Session;
  #burst?: Burst;
  #request?: { correlation: string; sent: number; timer: ReturnType<typeof setTimeout> };

  constructor(settings: ConnectionSettings, dial: Dialer) {
    this.#dial = dial;
    const counts = { received: 0, sent: 0, ackDelay: 0, unacknowledged: 0, hasMoreTopics: false };
    this.#status = { settings, phase: "closed", clientId: "", limits: [], subscriptions: [], ...counts };
  }

  dispatch(action: Action): void {
    switch (action.type) {
      case "connect":
        return this.#connect(action.settings, action.subscriptions);
      case "disconnect":
        return this.#session?.disconnect(DISCONNECT_CODES[action.how]);
      case "remove":
        return this.#session?.disconnect(0x00);
      case "subscribe":
        return this.#subscribe(action.filter);
      case "unsubscribe":
        return this.#unsubscribe(action.filter);
      case "publish":
        return this.#publish(action.draft);
      case "request":
        return this.#sendRequest(action.draft);
      case "burst":
        return this.#startBurst(action.draft, action.count, action.rate);
      case "stop burst":
        return this.#burst?.stop();
      case "delay acks":
        this.#status.ackDelay = action.milliseconds;
        return this.#session?.acks.setDelay(action.milliseconds);
      case "clear":
        this.#inbox = new Inbox();
        this.#isReset = true;
    }
  }

  /** Its status now, and what has arrived since this was last called. */
  takeUpdate(): Omit<ConnectionUpdate, "id"> {
    const status = structuredClone({
      ...this.#status,
      burst: this.#burst?.progress,
      sent: this.#status.sent + (this.#burst?.progress.sent ?? 0),
      unacknowledged: this.#session?.acks.pendingCount ?? 0,
      hasMoreTopics: this.#inbox.hasMoreTopics,
    });
    const isReset = this.#isReset;
    this.#isReset = false;
    return { status, isReset, ...this.#inbox.take() };
  }

  #connect(settings: ConnectionSettings, subscriptions?: SubscriptionRequest[]): void {
    const status = this.#status;
    this.#session?.disconnect(0x00);
    // Drop refused subscriptions: one of them may be why the last connection ended.
    status.subscriptions =
      subscriptions ?? status.subscriptions.filter(({ outcome }) => outcome?.ok !== false);
    Object.assign(status, { settings, phase: "connecting", clientId: settings.clientId, limits: [] });
    status.connack = undefined;
    status.closeReason = undefined;
    try {
      this.#session = new Session(settings, this.#dial, {
        connack: (outcome, connack) => this.#handleConnack(outcome, connack),
        message: (packet) => {
          status.received++;
          this.#handleMessage(toMessage(packet, status.received));
        },
        closed: (outcome) => this.#handleClose(outcome),
      });
      this.#session.acks.setDelay(status.ackDelay);
    } catch (error) {
      this.#handleClose({ ...notSent(error), name: "Not connected" });
    }
  }

  #handleConnack(outcome: Outcome, connack: IConnackPacket): void {
    const status = this.#status;
    status.connack = outcome;
    if (!outcome.ok) return;
    status.phase = "connected";
    status.limits = limitsOf(connack, status.settings);
    status.clientId = connack.properties?.assignedClientIdentifier ?? status.clientId;
    const missing = status.subscriptions.filter(({ outcome }) => !(connack.sessionPresent && outcome));
    missing.forEach((filter) => this.#subscribe(filter));
  }

  #handleClose(outcome?: Outcome): void {
    Object.assign(this.#status, { phase: "closed", closeReason: outcome });
    this.#session = undefined;
    this.#burst?.stop();
    this.#endRequest({ failure: failure("The connection ended before a response") });
  }

  #handleMessage(message: Message): void {
    this.#inbox.add(message);
    const request = this.#request;
    if (!request || message.topic !== this.#status.request?.responseTopic) return;
    if (toHex(message.correlationData ?? new Uint8Array()) === request.correlation) {
      this.#endRequest({ response: message, milliseconds: performance.now() - request.sent });
    }
  }

  #requireSession(): Session {
    if (!this.#session || this.#status.phase !== "connected") throw new Error(NOT_CONNECTED);
    return this.#session;
  }

  #subscribe(filter: SubscriptionRequest): void {
    const entry: Subscription = { ...filter, outcome: undefined };
    const all = this.#status.subscriptions;
    const index = all.findIndex((other) => other.filter === filter.filter);
    if (index < 0) all.push(entry);
    else all[index] = entry;
    try {
      this.#requireSession().send(subscribePacket(filter), (outcome) => (entry.outcome = outcome));
    } catch (error) {
      entry.outcome = notSent(error);
    }
  }

  #unsubscribe(filter: string): void {
    const status = this.#status;
    const forget = () => {
      status.subscriptions = status.subscriptions.filter((other) => other.filter !== filter);
    };
    const wasRefused = status.subscriptions.some(
      (other) => other.filter === filter && other.outcome?.ok === false,
    );
    if (wasRefused || status.phase !== "connected") return forget();
    this.#requireSession().send({ cmd: "unsubscribe", unsubscriptions: [filter] }, (outcome) => {
      status.unsubscribed = { filter, outcome };
      if (outcome.ok) forget();
    });
  }

  #publish(draft: MessageDraft, onRefused?: (outcome: Outcome) => void): void {
    const entry: ConnectionStatus["published"] = { topic: draft.topic, time: Date.now() };
    const done = (outcome: Outcome) => {
      entry.outcome = outcome;
      if (!outcome.ok) onRefused?.(outcome);
    };
    this.#status.published = entry;
    try {
      this.#requireSession().send(publishPacket(draft), done);
      this.#status.sent++;
    } catch (error) {
      done(notSent(error));
    }
  }

  #startBurst(draft: MessageDraft, count: number, rate?: number): void {
    this.#burst?.stop();
    this.#status.sent += this.#burst?.progress.sent ?? 0;
    this.#burst = undefined;
    this.#status.published = undefined;
    try {
      this.#burst = new Burst(this.#requireSession(), draft, count, rate);
    } catch (error) {
      this.#status.published = { topic: draft.topic, time: Date.now(), outcome: notSent(error) };
    }
  }

  /** Subscribes to a response topic if need be, publishes, and waits for the same correlation data. */
  #sendRequest(draft: MessageDraft): void {
    const status = this.#status;
    const responseTopic = draft.responseTopic || status.request?.responseTopic || `responses/${randomHex(4)}`;
    const request = { ...draft, responseTopic, correlationData: draft.correlationData || randomHex(4) };
    this.#endRequest({});
    status.request = { responseTopic };
    try {
      const correlation = toHex(toBytes(request.correlationData, request.correlationEncoding ?? "text"));
      const timeout = failure(
        "No response in 10 s",
        "A responder must publish on the response topic, with the same correlation data.",
      );
      const timer = setTimeout(() => this.#endRequest({ failure: timeout }), RESPONSE_TIMEOUT_MS);
      this.#request = { correlation, sent: performance.now(), timer };
    } catch (error) {
      status.request.failure = notSent(error);
      return;
    }
    if (!status.subscriptions.some(({ filter, outcome }) => filter === responseTopic && outcome?.ok)) {
      this.#subscribe({ filter: responseTopic, qos: draft.qos });
    }
    this.#publish(request, () => this.#endRequest({ failure: failure("The request was not published") }));
  }

  #endRequest(result: Partial<NonNullable<ConnectionStatus["request"]>>): void {
    if (!this.#request) return;
    clearTimeout(this.#request.timer);
    this.#request = undefined;
    Object.assign(this.#status.request ?? {}, result);
  }
}
