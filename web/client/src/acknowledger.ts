/** Acknowledges incoming messages in order, as slowly as it is told to. */

import type { IPublishPacket, Packet } from "mqtt-packet";

export class Acknowledger {
  readonly #write: (packet: Packet) => void;
  readonly #owed = new Map<number, { cmd: "puback" | "pubrec"; since: number }>();
  /** The ids of QoS 2 messages that have been shown and not yet released. */
  readonly #shown = new Set<number>();
  #delay: number | null = 0;
  #timer?: ReturnType<typeof setTimeout>;

  constructor(write: (packet: Packet) => void) {
    this.#write = write;
  }

  get owed(): number {
    return this.#owed.size;
  }

  /** In milliseconds from each message's arrival. With `null`, none is acknowledged. */
  setDelay(delay: number | null): void {
    this.#delay = delay;
    this.#pay();
  }

  /** Says whether the message is to be shown, which a repeat at QoS 2 is not. */
  take({ qos, messageId = 0 }: IPublishPacket): boolean {
    if (qos === 0) return true;
    this.#owed.set(messageId, { cmd: qos === 1 ? "puback" : "pubrec", since: performance.now() });
    if (this.#owed.size === 1) this.#pay();
    const isRepeat = qos === 2 && this.#shown.has(messageId);
    if (qos === 2) this.#shown.add(messageId);
    return !isRepeat;
  }

  release(messageId: number): void {
    this.#shown.delete(messageId);
    this.#write({ cmd: "pubcomp", messageId });
  }

  stop(): void {
    this.#owed.clear();
    clearTimeout(this.#timer);
  }

  #pay(): void {
    clearTimeout(this.#timer);
    if (this.#delay === null) return;
    for (const [messageId, { cmd, since }] of this.#owed) {
      const left = since + this.#delay - performance.now();
      if (left > 0) {
        this.#timer = setTimeout(() => this.#pay(), left);
        return;
      }
      this.#owed.delete(messageId);
      this.#write({ cmd, messageId });
    }
  }
}
