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

export class Store {
  #all: Shown[] = [];
  readonly #listeners = new Set<() => void>();

  /** A new list after each update. */
  readonly all = (): Shown[] => this.#all;

  readonly listen = (listener: () => void): (() => void) => {
    this.#listeners.add(listener);
    return () => this.#listeners.delete(listener);
  };

  readonly apply = ({ id, status, isFresh, messages = [], topics = [] }: Update): void => {
    const old = this.#all.find((shown) => shown.id === id);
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
