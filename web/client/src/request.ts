/** One request: it subscribes to a response topic, publishes, and waits for its own correlation data. */

import type { Message, MessageDraft, Outcome, RequestStatus } from "./model";
import { randomHex } from "./model";
import { publishPacket } from "./packets";
import { toText } from "./payload";
import { NO_SUBSCRIBERS, failure, notSent } from "./reasons";
import type { Session } from "./session";
import type { SubscriptionList } from "./subscriptions";

const TIMEOUT_MS = 10_000;

export class Request {
  readonly status: RequestStatus;
  readonly #topic: string;
  readonly #subscriptions: SubscriptionList;
  /** New for each request, so that no earlier response can pass for this one's. */
  readonly #correlationData = randomHex(8);
  readonly #timer: ReturnType<typeof setTimeout>;
  #sentAt?: number;
  #isOver = false;

  /** Throws if the draft cannot be sent. */
  constructor(
    session: Session,
    subscriptions: SubscriptionList,
    draft: MessageDraft & { responseTopic: string },
    onSent: () => void,
  ) {
    const { responseTopic, topic, qos } = draft;
    const packet = publishPacket({
      ...draft,
      correlationData: this.#correlationData,
      correlationEncoding: "text",
    });
    this.status = { responseTopic };
    this.#topic = topic;
    this.#subscriptions = subscriptions;
    this.#timer = setTimeout(() => this.#end({ failure: this.#timeout() }), TIMEOUT_MS);
    subscriptions.borrow({ filter: responseTopic, qos, isForResponse: true }, (outcome) => {
      if (this.#isOver) return;
      if (!outcome.ok) {
        const advice = `The request was not sent, because this client cannot subscribe to ${responseTopic}. Give a response topic that it may read, under Properties.`;
        return this.#end({ failure: { ...outcome, advice } });
      }
      try {
        this.#sentAt = performance.now();
        session.send(packet, (answer) => this.#handleAnswer(answer));
        onSent();
      } catch (error) {
        this.#end({ failure: notSent(error) });
      }
    });
  }

  handleMessage(message: Message): void {
    const { responseTopic } = this.status;
    if (this.#sentAt === undefined || message.topic !== responseTopic || !message.correlationData) return;
    // With a topic alias, the request's own topic is not known.
    const mayBeOwn = this.#topic === responseTopic || this.#topic === "";
    if (mayBeOwn && message.responseTopic === responseTopic) return;
    if (toText(message.correlationData) === this.#correlationData) {
      this.#end({ response: message, milliseconds: performance.now() - this.#sentAt });
    }
  }

  cancel(): void {
    this.#end({ failure: failure("The connection ended before a response") });
  }

  #handleAnswer(outcome: Outcome): void {
    if (!outcome.ok || outcome.code === NO_SUBSCRIBERS) this.#end({ failure: outcome });
  }

  #timeout(): Outcome {
    if (this.#sentAt === undefined)
      return failure("Not sent", "The subscription to the response topic has had no answer in 10 s.");
    const advice = "A responder must publish on the response topic, with the same correlation data.";
    return failure("No response in 10 s", advice);
  }

  #end(result: Partial<RequestStatus>): void {
    if (this.#isOver) return;
    this.#isOver = true;
    clearTimeout(this.#timer);
    Object.assign(this.status, result);
    this.#subscriptions.release(this.status.responseTopic);
  }
}
