import { CircleCheck, TriangleAlert } from "lucide-react";
import type { Schema } from "../api";
import { count, date, humanize } from "../format";
import { hexCode } from "../reasons";
import { Badge, Notice, Sentence } from "../ui/Text";

/** What a WeirMQ server has found wrong with a client. */
export function Findings({ findings }: { findings: Schema["Finding"][] }) {
  if (findings.length === 0) {
    return (
      <Notice tone="good">
        <CircleCheck /> The server sees nothing wrong with this client.
      </Notice>
    );
  }
  return (
    <ul className="stack tight" aria-label="Findings">
      {findings.map(({ code, message }, index) => (
        <li key={index} className="notice warn">
          <TriangleAlert />
          <div>
            <strong title={code}>{humanize(code)}</strong>
            <p>
              <Sentence>{message}</Sentence>
            </p>
          </div>
        </li>
      ))}
    </ul>
  );
}

/** Newest first. */
export function History({ history }: { history: Schema["HistoryEntry"][] }) {
  return (
    <ol className="entries">
      {history.toReversed().map(({ event, message, code, count: times, last_at }, index) => (
        <li key={index}>
          <div className="grow">
            <div className="row">
              <strong>{humanize(event)}</strong>
              {code != null && code > 0 && (
                <Badge tone={code >= 0x80 ? "bad" : "plain"}>{hexCode(code)}</Badge>
              )}
              {times > 1 && <Badge>{count(times)} times</Badge>}
              <small>{date(last_at)}</small>
            </div>
            <p className="muted">
              <Sentence>{message}</Sentence>
            </p>
          </div>
        </li>
      ))}
    </ol>
  );
}
