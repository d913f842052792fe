import { count, duration, plural } from "../format";
import type { BurstProgress, Version } from "../model";
import { OutcomeLine } from "./OutcomeLine";

/** It counts a message only once the server has confirmed it. */
export function BurstView({ burst, version }: { burst: BurstProgress; version: Version }) {
  const { sent, taken, unheard, refused, unanswered, seconds } = burst;
  const awaited = sent - taken - refused - unanswered;
  const unsent = burst.isSending ? 0 : burst.count - sent;
  const others = [
    refused > 0 && `${count(refused)} refused`,
    awaited > 0 && `${count(awaited)} awaiting confirmation`,
    unanswered > 0 && `${count(unanswered)} unconfirmed when the connection ended`,
    unsent > 0 && `${count(unsent)} not sent`,
  ];
  const verb = burst.qos === 0 ? "read by the server" : "acknowledged";
  const summary = `${count(taken)} of ${count(burst.count)} ${verb} in ${duration(seconds)}`;
  const knowsSubscribers = burst.qos > 0 && version === "5.0";
  return (
    <div className="stack tight" role="group" aria-label="Burst result">
      <progress aria-label="Burst" max={burst.count} value={taken + refused} />
      <p>{[summary, ...others].filter(Boolean).join(", ")}.</p>
      {unheard > 0 && (
        <p className="outcome warn">
          <strong>{plural(unheard, "message")} matched no subscriber.</strong>
        </p>
      )}
      {burst.isHeldBack && (
        <small>
          The server sets the pace, at about {count((taken + refused) / seconds)} a second. That is its rate
          limit, or a slow connection.
        </small>
      )}
      {!knowsSubscribers && (
        <small>
          {burst.qos === 0 ? "At QoS 0" : "On MQTT 3.1.1"} the server does not say whether it allowed them, or
          whether anyone is subscribed.
        </small>
      )}
      {burst.lastFailure && <OutcomeLine outcome={burst.lastFailure} />}
    </div>
  );
}
