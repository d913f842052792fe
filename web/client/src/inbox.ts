/** The latest messages and topics, within bounds, however many arrive. */

import type { Message, Topic } from "./model";

export const MAX_MESSAGES = 2000;
const MAX_MESSAGE_BYTES = 32 << 20;
export const MAX_TOPICS = 10_000;
/** How much payload is kept of each topic's last two messages. */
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
  readonly #topics = new Map<string, Topic>();
  #messages: Message[] = [];
  #changed = new Map<string, Topic>();

  add(message: Message): void {
    this.#messages.push(message);
    if (this.#messages.length >= 2 * MAX_MESSAGES) this.#messages = newest(this.#messages);
    const old = this.#topics.get(message.topic);
    if (!old && this.#topics.size >= MAX_TOPICS) {
      this.hasMoreTopics = true;
      return;
    }
    const isLarge = message.size > TOPIC_PAYLOAD_BYTES;
    const last = isLarge ? { ...message, payload: message.payload.slice(0, TOPIC_PAYLOAD_BYTES) } : message;
    const topic = { count: (old?.count ?? 0) + 1, last, previous: old?.last };
    this.#topics.set(message.topic, topic);
    this.#changed.set(message.topic, topic);
  }

  take(): { messages: Message[]; topics: Topic[] } {
    const taken = { messages: newest(this.#messages), topics: [...this.#changed.values()] };
    this.#messages = [];
    this.#changed = new Map();
    return taken;
  }
}
