/** Publishes many messages, as fast as the server takes them or at a set rate. */

import { type BurstProgress, type MessageDraft, type Outcome, randomHex } from "./model";
import { publishPacket } from "./packets";
import { NO_SUBSCRIBERS, notSent } from "./reasons";
import type { Session } from "./session";

export const MAX_BURST = 1_000_000;
/** In a topic or a text payload, this is replaced by the message's number. */
export const COUNTER = "{n}";
const TICK_MS = 10;
/** Limits each tick, so that the page stays responsive. */
const MAX_PER_TICK = 500;
/**
 * No more messages may be unconfirmed than the server has confirmed in this time, so that few wait in buffers
 * where Stop cannot reach them.
 */
const RECENT_MS = 1000;
const MIN_UNCONFIRMED = 10;
/** A server that takes this long over a message is holding the burst back. */
const SLOW_MS = 500;

export class Burst {
  readonly progress: BurstProgress;
  readonly #session: Session;
  readonly #draft: MessageDraft;
  readonly #rate: number;
  readonly #started = performance.now();
  readonly #timer: ReturnType<typeof setInterval>;
  /** A filter that nothing is subscribed to. */
  readonly #unusedFilter = `end-of-batch/${randomHex(4)}`;
  /** How many had been confirmed at each recent tick. */
  readonly #recent: { at: number; confirmed: number }[] = [];

  /** Throws if the draft cannot be sent. */
  constructor(session: Session, draft: MessageDraft, count: number, rate = Infinity) {
    session.checkSize(publishPacket(numbered(draft, count)));
    this.#session = session;
    this.#draft = draft;
    this.#rate = rate;
    const counts = { sent: 0, taken: 0, unheard: 0, refused: 0, unanswered: 0 };
    this.progress = { count, ...counts, qos: draft.qos, seconds: 0, isSending: true, isHeldBack: false };
    this.#timer = setInterval(() => this.#send(), TICK_MS);
  }

  /** Those that have been sent are still counted as their answers come. */
  stop(): void {
    this.progress.isSending = false;
    clearInterval(this.#timer);
  }

  #send(): void {
    const { progress } = this;
    const now = performance.now();
    const onSchedule = 1 + ((now - this.#started) / 1000) * this.#rate;
    const due = Math.min(progress.count, onSchedule, progress.sent + MAX_PER_TICK, this.#sendLimit(now));
    const before = progress.sent;
    const isQos0 = this.#draft.qos === 0;
    try {
      while (progress.sent + 1 <= due && this.#session.hasRoom) {
        const packet = publishPacket(numbered(this.#draft, progress.sent + 1));
        this.#session.send(packet, isQos0 ? () => {} : (outcome) => this.#count(outcome, 1, now));
        progress.sent++;
      }
      if (isQos0 && progress.sent > before) this.#confirmBatch(progress.sent - before, now);
    } catch (error) {
      progress.lastFailure = notSent(error);
      this.stop();
    }
    if (progress.sent === progress.count) this.stop();
  }

  /** The most that may have been sent by now. */
  #sendLimit(now: number): number {
    const confirmed = this.progress.taken + this.progress.refused;
    this.#recent.push({ at: now, confirmed });
    // A hidden page gets one tick a second, so keep the last one from before the recent time.
    while ((this.#recent[1]?.at ?? now) < now - RECENT_MS) this.#recent.shift();
    return confirmed + Math.max(MIN_UNCONFIRMED, confirmed - (this.#recent[0]?.confirmed ?? 0));
  }

  /**
   * QoS 0 has no answer, so this asks for one that the server gives only after it has read the batch. A ping
   * would not do: a server may answer that ahead of the publishes that its rate limit holds back.
   */
  #confirmBatch(size: number, sentAt: number): void {
    this.#session.send({ cmd: "unsubscribe", unsubscriptions: [this.#unusedFilter] }, (outcome) =>
      this.#count(outcome.isUnanswered ? outcome : { ok: true, name: "Read" }, size, sentAt),
    );
  }

  #count(outcome: Outcome, messages: number, sentAt: number): void {
    const { progress } = this;
    if (!outcome.ok) progress.lastFailure = outcome;
    if (outcome.isUnanswered) {
      progress.unanswered += messages;
      return;
    }
    progress[outcome.ok ? "taken" : "refused"] += messages;
    if (outcome.code === NO_SUBSCRIBERS) progress.unheard += messages;
    progress.seconds = (performance.now() - this.#started) / 1000;
    progress.isHeldBack ||= performance.now() - sentAt >= SLOW_MS;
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
