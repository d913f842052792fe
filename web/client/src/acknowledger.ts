/** Acknowledges incoming messages in order, after a configurable delay. */

import type { IPublishPacket, Packet } from "mqtt-packet";

export class Acknowledger {
  readonly #write: (packet: Packet) => void;
  readonly #pending = new Map<number, { cmd: "puback" | "pubrec"; since: number }>();
  readonly #awaitingPubrel: Set<number>;
  #delay: number | null = 0;
  #timer?: ReturnType<typeof setTimeout>;

  /** `awaitingPubrel` belongs to the session, and so outlasts this connection. */
  constructor(write: (packet: Packet) => void, awaitingPubrel: Set<number>) {
    this.#write = write;
    this.#awaitingPubrel = awaitingPubrel;
  }

  get pendingCount(): number {
    return this.#pending.size;
  }

  /** In milliseconds from each message's arrival. With `null`, none is acknowledged. */
  setDelay(delay: number | null): void {
    this.#delay = delay;
    this.#sendDue();
  }

  /** Schedules the acknowledgement. Returns false for a duplicate QoS 2 message, which must not be shown. */
  handlePublish({ qos, messageId = 0 }: IPublishPacket): boolean {
    if (qos === 0) return true;
    this.#pending.set(messageId, { cmd: qos === 1 ? "puback" : "pubrec", since: performance.now() });
    if (this.#pending.size === 1) this.#sendDue();
    const isRepeat = qos === 2 && this.#awaitingPubrel.has(messageId);
    if (qos === 2) this.#awaitingPubrel.add(messageId);
    return !isRepeat;
  }

  handlePubrel(messageId: number): void {
    this.#awaitingPubrel.delete(messageId);
    this.#write({ cmd: "pubcomp", messageId });
  }

  stop(): void {
    this.#pending.clear();
    clearTimeout(this.#timer);
  }

  #sendDue(): void {
    clearTimeout(this.#timer);
    if (this.#delay === null) return;
    for (const [messageId, { cmd, since }] of this.#pending) {
      const left = since + this.#delay - performance.now();
      if (left > 0) {
        this.#timer = setTimeout(() => this.#sendDue(), left);
        return;
      }
      this.#pending.delete(messageId);
      this.#write({ cmd, messageId });
    }
  }
}
