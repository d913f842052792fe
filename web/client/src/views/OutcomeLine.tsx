import { CircleAlert, CircleCheck, Info, LoaderCircle } from "lucide-react";
import type { Outcome } from "../model";
import { NO_SUBSCRIBERS, formatOutcome } from "../reasons";
import { Sentence } from "../ui/Text";

/** A reason code by number and name, with the server's reason string and what to do next. */
export function OutcomeLine({
  outcome,
  waiting = "Waiting for the server",
}: {
  outcome?: Outcome;
  waiting?: string;
}) {
  if (!outcome) {
    return (
      <p className="outcome muted">
        <LoaderCircle className="spin" /> {waiting}
      </p>
    );
  }
  const { ok, reason, advice } = outcome;
  const tone = toneOf(outcome);
  return (
    <p className={`outcome ${tone}`} role={ok ? "status" : "alert"}>
      {{ good: <CircleCheck />, plain: <Info />, warn: <CircleAlert />, bad: <CircleAlert /> }[tone]}
      <span>
        <strong>{formatOutcome(outcome)}</strong>
        {reason && (
          <q>
            <Sentence>{reason}</Sentence>
          </q>
        )}
        {advice && <span className="muted">{advice}</span>}
      </span>
    </p>
  );
}

function toneOf({ ok, code, isUnanswered }: Outcome) {
  if (!ok) return "bad";
  if (code === NO_SUBSCRIBERS) return "warn";
  return isUnanswered ? "plain" : "good";
}
