/** The views' state of each connection, built from updates. */

import { newest } from "./inbox";
import type { Message, ConnectionStatus, Topic, ConnectionUpdate } from "./model";
import { Tree } from "./tree";

export interface ConnectionState {
  id: string;
  status: ConnectionStatus;
  /** Oldest first. */
  messages: Message[];
  /** Mutated in place. */
  topics: Tree<Topic>;
}

/** How much of a connection's state another store, such as a webview's, has received. */
export interface SyncCursor {
  topics: Tree<Topic>;
  number: number;
}

/** One update with everything since the cursor `from`, and the new cursor. */
export function updateSince(
  { id, status, messages, topics }: ConnectionState,
  from?: SyncCursor,
): [ConnectionUpdate, SyncCursor] {
  const isReset = from?.topics !== topics;
  const isNew = ({ number }: Message) => isReset || number > from.number;
  const changes = {
    messages: messages.filter(isNew),
    topics: topics.values().filter(({ last }) => isNew(last)),
  };
  return [
    { id, status, isReset, ...changes },
    { topics, number: status.received },
  ];
}

export class Store {
  #all: ConnectionState[] = [];
  readonly #listeners = new Set<() => void>();

  /** A new list after each update. */
  readonly all = (): ConnectionState[] => this.#all;

  get(id: string): ConnectionState | undefined {
    return this.#all.find((connection) => connection.id === id);
  }

  readonly listen = (listener: () => void): (() => void) => {
    this.#listeners.add(listener);
    return () => this.#listeners.delete(listener);
  };

  readonly apply = ({ id, status, isReset, messages = [], topics = [] }: ConnectionUpdate): void => {
    const old = this.get(id);
    if (status) {
      const kept = old && !isReset ? old : { messages: [], topics: new Tree<Topic>() };
      topics.forEach((topic) => kept.topics.set(topic.last.topic, topic));
      const all = messages.length > 0 ? newest([...kept.messages, ...messages]) : kept.messages;
      const connection = { id, status, messages: all, topics: kept.topics };
      this.#all = old ? this.#all.with(this.#all.indexOf(old), connection) : [...this.#all, connection];
    } else {
      this.#all = this.#all.filter((connection) => connection !== old);
    }
    this.#listeners.forEach((listener) => listener());
  };
}
