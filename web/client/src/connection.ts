/** One entry in the list of connections: it carries out actions, and keeps the status that views show. */

import type { IConnackPacket } from "mqtt-packet";
import { Burst } from "./burst";
import { Inbox } from "./inbox";
import {
  type Action,
  type ConnectionSettings,
  type ConnectionStatus,
  type ConnectionUpdate,
  type Login,
  type MessageDraft,
  type Outcome,
  type SubscriptionRequest,
  asksForPersistence,
} from "./model";
import { randomHex } from "./model";
import { limitsOf, publishPacket, toMessage } from "./packets";
import { notSent } from "./reasons";
import { Request } from "./request";
import { Session } from "./session";
import { SessionState, brokerOf } from "./sessionState";
import { SubscriptionList } from "./subscriptions";
import type { Dialer } from "./transport";
import type { WithPairs } from "./wire";

/** An abrupt disconnect sends no DISCONNECT, so it has no code. */
const DISCONNECT_CODES = { normally: 0x00, "with will": 0x04, abruptly: undefined };

export class Connection {
  readonly #dial: Dialer;
  readonly #status: ConnectionStatus;
  readonly #subscriptions = new SubscriptionList();
  readonly #sessionState = new SessionState();
  #inbox = new Inbox();
  #isReset = false;
  #session?: Session;
  /** The server keeps the last accepted session after its connection. */
  #isPersistent = false;
  /** The response topic of a request that names none. */
  /** Until then, what is known of the session is from before a reload. */
  #isFirstConnack = true;
  #responseTopic = "";
  #burst?: Burst;
  #request?: Request;

  constructor(settings: ConnectionSettings, dial: Dialer) {
    this.#dial = dial;
    const counts = { received: 0, sent: 0, ackDelay: 0, unacknowledged: 0 };
    const flags = { hasMoreTopics: false, hasUnknownSession: false };
    const { clientId } = settings;
    this.#status = {
      settings,
      phase: "closed",
      clientId,
      limits: [],
      subscriptions: [],
      ...counts,
      ...flags,
    };
  }

  dispatch(action: Action): void {
    switch (action.type) {
      case "connect":
        return this.#connect(action.settings, action.login, action.subscriptions);
      case "restore":
        return this.#subscriptions.restore(
          action.subscriptions,
          action.removed,
          asksForPersistence(action.settings),
        );
      case "disconnect":
        return this.#session?.disconnect(DISCONNECT_CODES[action.how]);
      case "remove":
        return this.#session?.disconnect(0x00);
      case "subscribe":
        return this.#subscriptions.add(action.filter);
      case "unsubscribe":
        return this.#subscriptions.remove(action.filter);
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
        return this.#clearMessages();
    }
  }

  /** Its status now, and what has arrived since this was last called. */
  takeUpdate(): Omit<ConnectionUpdate, "id"> {
    const status = structuredClone({
      ...this.#status,
      subscriptions: this.#subscriptions.list(),
      unsubscribed: this.#subscriptions.lastRemoval,
      burst: this.#burst?.progress,
      request: this.#request?.status,
      sent: this.#status.sent + (this.#burst?.progress.sent ?? 0),
      unacknowledged: this.#session?.acks.pendingCount ?? 0,
      hasMoreTopics: this.#inbox.hasMoreTopics,
    });
    const isReset = this.#isReset;
    this.#isReset = false;
    return { status, isReset, ...this.#inbox.take() };
  }

  #connect(settings: ConnectionSettings, login?: Login, subscriptions?: SubscriptionRequest[]): void {
    const status = this.#status;
    this.#session?.disconnect(0x00);
    this.#forgetBurst();
    this.#request = undefined;
    if (brokerOf(settings) !== brokerOf(status.settings)) {
      this.#clearMessages();
      Object.assign(status, { received: 0, sent: 0 });
    }
    if (subscriptions) this.#subscriptions.replace(subscriptions);
    Object.assign(status, { settings, phase: "connecting", clientId: settings.clientId, limits: [] });
    Object.assign(status, { connack: undefined, closeReason: undefined, published: undefined });
    try {
      this.#session = new Session({ ...settings, ...login }, this.#sessionState, this.#dial, {
        connack: (outcome, connack) => this.#handleConnack(outcome, connack),
        message: (packet) => {
          status.received++;
          const message = toMessage(packet, status.received);
          this.#inbox.add(message);
          this.#request?.handleMessage(message);
        },
        closed: (outcome) => this.#handleClose(outcome),
      });
      this.#session.acks.setDelay(status.ackDelay);
    } catch (error) {
      this.#handleClose({ ...notSent(error), name: "Not connected" });
    }
  }

  #handleConnack(outcome: Outcome, connack: WithPairs<IConnackPacket>): void {
    const status = this.#status;
    const { settings } = status;
    status.connack = outcome;
    if (!outcome.ok || !this.#session) return;
    const { assignedClientIdentifier, sessionExpiryInterval, responseInformation } = connack.properties ?? {};
    status.phase = "connected";
    status.limits = limitsOf(connack, settings);
    status.clientId = assignedClientIdentifier ?? status.clientId;
    const expiry = sessionExpiryInterval ?? settings.sessionExpiry ?? 0;
    this.#isPersistent = settings.version === "5.0" ? expiry > 0 : !settings.cleanStart;
    this.#responseTopic = `${responseInformation?.replace(/\/$/, "") ?? "responses"}/${randomHex(4)}`;
    const isSameSession = this.#sessionState.handleConnack(settings, status.clientId, connack.sessionPresent);
    status.hasUnknownSession = !this.#sessionState.isKnown;
    this.#session.releaseInterrupted();
    this.#subscriptions.handleConnected(
      this.#session,
      isSameSession || (this.#isFirstConnack && connack.sessionPresent),
    );
    this.#isFirstConnack = false;
  }

  #handleClose(outcome?: Outcome): void {
    Object.assign(this.#status, { phase: "closed", closeReason: outcome, hasUnknownSession: false });
    this.#session = undefined;
    this.#burst?.stop();
    this.#request?.cancel();
    this.#subscriptions.handleClosed(this.#isPersistent);
  }

  #clearMessages(): void {
    this.#inbox = new Inbox();
    this.#isReset = true;
  }

  /** Shows why as the last publish's outcome, if `send` throws or there is no connection. */
  #trySending(draft: MessageDraft, send: (session: Session) => void): void {
    this.#status.published = undefined;
    try {
      if (!this.#session || this.#status.phase !== "connected") throw new Error("Connect first.");
      send(this.#session);
    } catch (error) {
      this.#status.published = { topic: draft.topic, time: Date.now(), outcome: notSent(error) };
    }
  }

  #publish(draft: MessageDraft): void {
    this.#trySending(draft, (session) => {
      const entry: ConnectionStatus["published"] = { topic: draft.topic, time: Date.now() };
      session.send(publishPacket(draft), (outcome) => (entry.outcome = outcome));
      this.#status.published = entry;
      this.#status.sent++;
    });
  }

  #startBurst(draft: MessageDraft, count: number, rate?: number): void {
    this.#forgetBurst();
    this.#trySending(draft, (session) => (this.#burst = new Burst(session, draft, count, rate)));
  }

  #forgetBurst(): void {
    this.#burst?.stop();
    this.#status.sent += this.#burst?.progress.sent ?? 0;
    this.#burst = undefined;
  }

  #sendRequest(draft: MessageDraft): void {
    this.#request?.cancel();
    this.#request = undefined;
    const request = { ...draft, responseTopic: draft.responseTopic || this.#responseTopic };
    this.#trySending(draft, (session) => {
      this.#request = new Request(session, this.#subscriptions, request, () => this.#status.sent++);
    });
  }
}
