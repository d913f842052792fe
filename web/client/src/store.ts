/** What the views know of the connections, put together from updates. */

import { newest } from "./inbox";
import type { Message, Status, Topic, Update } from "./model";
import { Tree } from "./tree";

export interface Shown {
  id: string;
  status: Status;
  /** Oldest first. */
  messages: Message[];
  /** It is changed in place. */
  topics: Tree<Topic>;
}

/** How far a copy of one connection, in another store, has been brought. */
export interface Place {
  topics: Tree<Topic>;
  number: number;
}

/** The update that brings a copy from its place up to now, however many it has missed. */
export function catchUp({ id, status, messages, topics }: Shown, from?: Place): [Update, Place] {
  const isFresh = from?.topics !== topics;
  const isNew = ({ number }: Message) => isFresh || number > from.number;
  const news = {
    messages: messages.filter(isNew),
    topics: topics.values().filter(({ last }) => isNew(last)),
  };
  return [
    { id, status, isFresh, ...news },
    { topics, number: status.received },
  ];
}

export class Store {
  #all: Shown[] = [];
  readonly #listeners = new Set<() => void>();

  /** A new list after each update. */
  readonly all = (): Shown[] => this.#all;

  get(id: string): Shown | undefined {
    return this.#all.find((shown) => shown.id === id);
  }

  readonly listen = (listener: () => void): (() => void) => {
    this.#listeners.add(listener);
    return () => this.#listeners.delete(listener);
  };

  readonly apply = ({ id, status, isFresh, messages = [], topics = [] }: Update): void => {
    const old = this.get(id);
    if (status) {
      const kept = old && !isFresh ? old : { messages: [], topics: new Tree<Topic>() };
      topics.forEach((topic) => kept.topics.set(topic.last.topic, topic));
      const all = messages.length > 0 ? newest([...kept.messages, ...messages]) : kept.messages;
      const shown = { id, status, messages: all, topics: kept.topics };
      this.#all = old ? this.#all.with(this.#all.indexOf(old), shown) : [...this.#all, shown];
    } else {
      this.#all = this.#all.filter((shown) => shown !== old);
    }
    this.#listeners.forEach((listener) => listener());
  };
}
