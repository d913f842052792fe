/** Publishes many messages, as fast as the server's window allows or at a set rate. */

import type { BurstProgress, MessageDraft, Outcome } from "./model";
import { publishPacket } from "./packets";
import type { Session } from "./session";

export const MAX_BURST = 1_000_000;
/** In a topic or a text payload, this is replaced by the message's number. */
export const COUNTER = "{n}";
const TICK_MS = 10;
/** Limits each tick, so that the page stays responsive. */
const MAX_PER_TICK = 500;

export class Burst {
  readonly progress: BurstProgress;
  readonly #session: Session;
  readonly #draft: MessageDraft;
  readonly #rate: number;
  readonly #started = performance.now();
  readonly #timer: ReturnType<typeof setInterval>;

  /** Throws if the draft cannot be sent. */
  constructor(session: Session, draft: MessageDraft, count: number, rate = Infinity) {
    publishPacket(numbered(draft, count));
    this.#session = session;
    this.#draft = draft;
    this.#rate = rate;
    this.progress = { count, sent: 0, finished: 0, refused: 0, seconds: 0, isRunning: true };
    this.#timer = setInterval(() => this.#send(), TICK_MS);
  }

  stop(): void {
    this.progress.isRunning = false;
    clearInterval(this.#timer);
  }

  #send(): void {
    const { progress } = this;
    progress.seconds = (performance.now() - this.#started) / 1000;
    const due = Math.min(progress.count, 1 + progress.seconds * this.#rate, progress.sent + MAX_PER_TICK);
    while (progress.sent + 1 <= due && this.#session.hasRoom) {
      progress.sent++;
      const packet = publishPacket(numbered(this.#draft, progress.sent));
      this.#session.send(packet, (outcome) => this.#count(outcome));
    }
  }

  #count(outcome: Outcome): void {
    if (!outcome.ok) {
      this.progress.refused++;
      this.progress.lastRefusal = outcome;
    }
    this.progress.finished++;
    if (this.progress.finished === this.progress.count) this.stop();
  }
}

function numbered(draft: MessageDraft, number: number): MessageDraft {
  const fill = (text: string) => text.replaceAll(COUNTER, String(number));
  return {
    ...draft,
    topic: fill(draft.topic),
    payload: draft.encoding === "text" ? fill(draft.payload) : draft.payload,
  };
}
