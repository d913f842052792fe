import { CircleAlert, CircleCheck, LoaderCircle } from "lucide-react";
import type { Outcome } from "../model";
import { visible } from "../payload";
import { formatOutcome } from "../reasons";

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
  return (
    <p className={ok ? "outcome good" : "outcome bad"} role={ok ? "status" : "alert"}>
      {ok ? <CircleCheck /> : <CircleAlert />}
      <span>
        <strong>{formatOutcome(outcome)}</strong>
        {reason && <q>{visible(reason)}</q>}
        {advice && <span className="muted">{advice}</span>}
      </span>
    </p>
  );
}
