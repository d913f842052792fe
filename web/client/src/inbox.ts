/** The latest messages and topics, within bounds, however many arrive. */

import type { Message, Topic } from "./model";

export const MAX_MESSAGES = 2000;
const MAX_MESSAGE_BYTES = 32 << 20;
export const MAX_TOPICS = 10_000;
/** How much payload is kept of each topic's last message. */
const TOPIC_PAYLOAD_BYTES = 4096;

/** The newest messages that fit the count and size limits, oldest first. */
export function newest(messages: Message[]): Message[] {
  let bytes = 0;
  const lastDropped = messages.findLastIndex((message, index) => {
    bytes += message.payload.length;
    return index < messages.length - MAX_MESSAGES || bytes > MAX_MESSAGE_BYTES;
  });
  return lastDropped < 0 ? messages : messages.slice(lastDropped + 1);
}

/** Gathers what arrives between two updates. */
export class Inbox {
  hasMoreTopics = false;
  readonly #counts = new Map<string, number>();
  #messages: Message[] = [];
  #latest = new Map<string, Message>();

  add(message: Message): void {
    this.#messages.push(message);
    if (this.#messages.length >= 2 * MAX_MESSAGES) this.#messages = newest(this.#messages);
    const count = this.#counts.get(message.topic) ?? 0;
    if (count === 0 && this.#counts.size >= MAX_TOPICS) {
      this.hasMoreTopics = true;
      return;
    }
    this.#counts.set(message.topic, count + 1);
    this.#latest.set(message.topic, message);
  }

  take(): { messages: Message[]; topics: Topic[] } {
    const topics = Array.from(this.#latest.values(), (last) => ({
      count: this.#counts.get(last.topic) ?? 0,
      last:
        last.size > TOPIC_PAYLOAD_BYTES
          ? { ...last, payload: last.payload.slice(0, TOPIC_PAYLOAD_BYTES) }
          : last,
    }));
    const messages = newest(this.#messages);
    this.#messages = [];
    this.#latest = new Map();
    return { messages, topics };
  }
}
