/**
 * The client's side of one MQTT connection.
 *
 * MQTT.js would not do here: it ignores the server's Receive Maximum, hides most reason codes, and
 * stops reading while it holds back an acknowledgement, which a real slow device does not.
 */

import { Buffer } from "buffer";
import type {
  IConnackPacket,
  IPublishPacket,
  ISubscribePacket,
  IUnsubscribePacket,
  Packet,
} from "mqtt-packet";
import { Acknowledger } from "./acknowledger";
import { bytes as size, count } from "./format";
import type { Outcome, ConnectionSettings } from "./model";
import { connectPacket } from "./packets";
import { type ReasonPacket, failure, outcomeOf } from "./reasons";
import type { SessionState } from "./sessionState";
import type { Dialer, Transport } from "./transport";
import { type WithPairs, decoder, encode } from "./wire";

const CONNECT_TIMEOUT_MS = 10_000;
/** The limit on publishes in flight, if the server's Receive Maximum is higher or absent. */
const MAX_IN_FLIGHT = { "5.0": 1024, "3.1.1": 64 };
const MAX_BACKLOG_BYTES = 1 << 20;

export interface SessionEvents {
  connack(outcome: Outcome, connack: WithPairs<IConnackPacket>): void;
  message(packet: WithPairs<IPublishPacket>): void;
  /** The last event. `outcome` is unset if a CONNACK refused the connection. */
  closed(outcome?: Outcome): void;
}

type Request = WithPairs<IPublishPacket | ISubscribePacket | IUnsubscribePacket>;
export type Done = (outcome: Outcome) => void;

export class Session {
  readonly acks: Acknowledger;
  readonly #state: SessionState;
  readonly #settings: ConnectionSettings;
  readonly #events: SessionEvents;
  readonly #transport: Transport;
  readonly #pending = new Map<number, { done: Done; isPublish: boolean; received?: Outcome }>();
  /** Publishes that wait for room in the server's window. */
  readonly #waiting: [IPublishPacket, Done][] = [];
  readonly #aliases = new Map<number, string>();
  #window = 0;
  #maxPacketBytes = Infinity;
  #inFlight = 0;
  /** Starts at random, to avoid packet ids that an earlier connection left in use in the session. */
  #lastId = Math.floor(Math.random() * 65_535);
  #output: Buffer[] = [];
  #outputBytes = 0;
  #timer: ReturnType<typeof setTimeout>;
  #unansweredPings = 0;
  #isClosed = false;

  constructor(settings: ConnectionSettings, state: SessionState, dial: Dialer, events: SessionEvents) {
    this.acks = new Acknowledger((packet) => this.#write(packet), state.awaitingPubrel);
    this.#state = state;
    this.#settings = settings;
    this.#events = events;
    const connectBytes = encode(connectPacket(settings), settings.version);
    const decode = decoder(
      settings.version,
      (packet) => this.#handle(packet),
      () => this.#close(failure("The answer is not MQTT", "Check the port, TLS and the MQTT version.")),
    );
    this.#transport = dial(settings, {
      opened: () => this.#transport.write(connectBytes),
      received: (bytes) => {
        this.#unansweredPings = 0;
        decode(bytes);
      },
      closed: (outcome) => this.#close(outcome ?? this.#closedWithoutReason()),
    });
    const timeout = failure("No answer in 10 s", "Check the address, the port and any firewall.");
    this.#timer = setTimeout(() => this.#close(timeout), CONNECT_TIMEOUT_MS);
  }

  get isOpen(): boolean {
    return !this.#isClosed;
  }

  /** Whether a publish would be sent immediately. */
  get hasRoom(): boolean {
    const backlog = this.#outputBytes + this.#transport.backlog();
    return !this.#isClosed && this.#inFlight < this.#window && backlog < MAX_BACKLOG_BYTES;
  }

  /** Throws an error for the user if the server would close the connection over this packet's size. */
  checkSize(packet: Request): void {
    this.#encodeWithinLimit({ ...packet, messageId: 1 });
  }

  /** `done` is called once, at the latest when the connection ends. It throws like {@link checkSize}. */
  send(packet: Request, done: Done): void {
    if (packet.cmd === "publish" && packet.qos === 0) {
      this.#buffer(this.#encodeWithinLimit(packet));
      const advice = "At QoS 0 the server does not say whether it has accepted a message.";
      done({ ok: true, isUnanswered: true, name: "Written to the connection", advice });
    } else if (packet.cmd === "publish" && this.#inFlight >= this.#window) {
      this.checkSize(packet);
      this.#waiting.push([packet, done]);
    } else {
      do this.#lastId = (this.#lastId % 65_535) + 1;
      while (this.#pending.has(this.#lastId) || this.#state.unreleased.has(this.#lastId));
      this.#buffer(this.#encodeWithinLimit({ ...packet, messageId: this.#lastId }));
      this.#pending.set(this.#lastId, { done, isPublish: packet.cmd === "publish" });
      if (packet.cmd === "publish") this.#inFlight++;
      if (packet.cmd === "publish" && packet.qos === 2) this.#state.unreleased.add(this.#lastId);
    }
  }

  /** Finishes the QoS 2 publishes that the last connection left open, or each would keep a place in the window. */
  releaseInterrupted(): void {
    for (const messageId of this.#state.unreleased) this.#write({ cmd: "pubrel", messageId });
  }

  /** Without a reason code it closes without a DISCONNECT, like a device that loses power. */
  disconnect(reasonCode?: number): void {
    if (reasonCode !== undefined && this.#window > 0) this.#write({ cmd: "disconnect", reasonCode });
    this.#close({ ok: true, name: "Disconnected" });
  }

  #handle(packet: WithPairs<Packet>): void {
    if (this.#isClosed) return;
    const outcome = (answer: ReasonPacket, code?: number) => {
      const properties: { reasonString?: string; serverReference?: string; userProperties?: unknown } =
        ("properties" in packet && packet.properties) || {};
      const reason = [properties.reasonString, properties.serverReference].filter(Boolean).join(": ");
      return outcomeOf(answer, this.#settings.version, code, reason || undefined);
    };
    const messageId = packet.messageId ?? 0;
    switch (packet.cmd) {
      case "connack":
        return this.#handleConnack(packet, outcome("CONNACK", packet.reasonCode ?? packet.returnCode));
      case "publish":
        return this.#handlePublish(packet);
      case "pubrel":
        return this.acks.handlePubrel(messageId);
      case "puback":
        return this.#finish(messageId, outcome("PUBACK", packet.reasonCode));
      case "pubrec":
        return this.#handlePubrec(messageId, outcome("PUBREC", packet.reasonCode));
      case "pubcomp":
        return this.#finish(messageId, outcome("PUBCOMP", packet.reasonCode));
      case "suback":
        return this.#finish(messageId, outcome("SUBACK", packet.granted[0] as number));
      case "unsuback":
        return this.#finish(messageId, outcome("UNSUBACK", (packet.granted as number[] | undefined)?.[0]));
      case "disconnect":
        return this.#close(outcome("DISCONNECT", packet.reasonCode));
    }
  }

  #handleConnack(connack: IConnackPacket, outcome: Outcome): void {
    clearTimeout(this.#timer);
    if (outcome.ok) {
      const max = MAX_IN_FLIGHT[this.#settings.version];
      this.#window = Math.min(connack.properties?.receiveMaximum || max, max);
      this.#maxPacketBytes = connack.properties?.maximumPacketSize ?? Infinity;
      const keepAlive = connack.properties?.serverKeepAlive ?? this.#settings.keepAlive;
      // Twice as often as needed, because a browser runs the timers of a hidden page late.
      if (keepAlive > 0) this.#timer = setInterval(() => this.#ping(), keepAlive * 500);
    }
    this.#events.connack(outcome, connack);
    if (!outcome.ok) this.#close();
  }

  #handlePublish(packet: IPublishPacket): void {
    const alias = packet.properties?.topicAlias;
    if (alias !== undefined) {
      packet.topic ||= this.#aliases.get(alias) ?? "";
      this.#aliases.set(alias, packet.topic);
    }
    if (this.acks.handlePublish(packet)) this.#events.message(packet);
  }

  #handlePubrec(messageId: number, outcome: Outcome): void {
    if (!outcome.ok) return this.#finish(messageId, outcome);
    const exchange = this.#pending.get(messageId);
    if (exchange) exchange.received = outcome;
    this.#write({ cmd: "pubrel", messageId });
  }

  #finish(messageId: number, outcome: Outcome): void {
    this.#state.unreleased.delete(messageId);
    const exchange = this.#pending.get(messageId);
    if (!exchange) return;
    this.#pending.delete(messageId);
    if (exchange.isPublish) {
      this.#inFlight--;
      const next = this.#waiting.shift();
      if (next) this.send(...next);
    }
    // After a successful PUBCOMP, report the PUBREC, whose code may be "No matching subscribers".
    exchange.done((outcome.ok && exchange.received) || outcome);
  }

  #ping(): void {
    this.#unansweredPings++;
    if (this.#unansweredPings <= 2) return this.#write({ cmd: "pingreq" });
    this.#close(failure("The server has stopped answering", "Check the network, and connect again."));
  }

  #encodeWithinLimit(packet: Request): Buffer {
    const bytes = encode(packet, this.#settings.version);
    if (bytes.length <= this.#maxPacketBytes) return bytes;
    throw new Error(
      `The packet has ${count(bytes.length)} bytes, and the server's Maximum Packet Size is ${size(this.#maxPacketBytes)}.`,
    );
  }

  #write(packet: Packet): void {
    this.#buffer(encode(packet, this.#settings.version));
  }

  /** All the packets caused by one event go out in one write. */
  #buffer(bytes: Buffer): void {
    if (this.#isClosed) return;
    this.#outputBytes += bytes.length;
    this.#output.push(bytes);
    if (this.#output.length === 1) queueMicrotask(() => this.#flush());
  }

  #flush(): void {
    if (this.#output.length > 0) this.#transport.write(Buffer.concat(this.#output));
    this.#output = [];
    this.#outputBytes = 0;
  }

  #closedWithoutReason(): Outcome {
    if (this.#window === 0)
      return failure("Closed before a CONNACK", "Check the port, TLS and the MQTT version.");
    const isV311 = this.#settings.version !== "5.0";
    return failure(
      "Connection lost",
      isV311 ? "MQTT 3.1.1 cannot say why. On MQTT 5 the server can." : undefined,
    );
  }

  #close(outcome?: Outcome): void {
    if (this.#isClosed) return;
    this.#flush();
    this.#isClosed = true;
    clearTimeout(this.#timer);
    this.acks.stop();
    this.#transport.close();
    const unanswered = [...this.#pending.values()]
      .map(({ done }) => done)
      .concat(this.#waiting.map(([, done]) => done));
    const interrupted = outcome?.packet ? outcome : failure("The connection ended before an answer");
    unanswered.forEach((done) => done({ ...interrupted, ok: false, isUnanswered: true }));
    this.#events.closed(outcome);
  }
}
