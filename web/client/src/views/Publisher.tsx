import { Send } from "lucide-react";
import { type ReactNode, useRef, useState } from "react";
import { COUNTER, MAX_BURST } from "../burst";
import { clockTime, count, duration } from "../format";
import type { Action, MessageDraft, RequestStatus, ConnectionStatus } from "../model";
import { Choice, Form, NumberField, fieldBinder } from "../ui/Fields";
import { Name } from "../ui/Text";
import { BurstView } from "./BurstView";
import { DraftFields, PropertyFields } from "./DraftFields";
import { OutcomeLine } from "./OutcomeLine";
import { PayloadView } from "./PayloadView";

export type Mode = "publish" | "burst" | "request";
const MODES = [
  ["publish", "One"],
  ["burst", "Burst"],
  ["request", "Request"],
] as const;
const VERBS = { publish: "Publish", burst: "Send burst", request: "Send request" };

export interface PublishForm {
  mode: Mode;
  draft: MessageDraft;
}

interface Props {
  status: ConnectionStatus;
  dispatch: (action: Action) => void;
  form: PublishForm;
  onChange: (form: PublishForm) => void;
  /** The publishes a second that the broker is known to allow. */
  rateLimit?: number;
  /** More ways to fill in the payload. */
  children?: ReactNode;
}

export function Publisher({ status, dispatch, form, onChange, rateLimit, children }: Props) {
  const results = useRef<HTMLDivElement>(null);
  const [burst, setBurst] = useState<{ count?: number; rate?: number }>({ count: 200 });
  const isV5 = status.settings.version === "5.0";
  const { draft } = form;
  const mode = form.mode === "request" && !isV5 ? "publish" : form.mode;
  const bind = fieldBinder(form, onChange);
  const setDraft = bind("draft").onChange;
  const send = () => {
    dispatch(
      mode === "burst"
        ? { type: mode, draft, count: burst.count ?? 1, rate: burst.rate }
        : { type: mode, draft },
    );
    results.current?.scrollIntoView({ block: "nearest" });
  };
  return (
    <section className="card publisher" aria-label="Publish">
      <Form onSubmit={send}>
        <div className="row spread">
          <h2>Publish</h2>
          <Choice<Mode>
            label="How to publish"
            options={isV5 ? MODES : MODES.slice(0, 2)}
            {...bind("mode")}
            value={mode}
          />
        </div>
        <DraftFields draft={draft} onChange={setDraft} />
        {children}
        {mode === "burst" && (
          <div className="columns">
            <NumberField
              label="Messages"
              required
              min={1}
              max={MAX_BURST}
              hint={`${COUNTER} counts them.`}
              {...fieldBinder(burst, setBurst)("count")}
            />
            <NumberField
              label="Per second"
              min={1}
              placeholder="no limit"
              hint={rateLimit !== undefined && `The rate limit is ${count(rateLimit)}.`}
              {...fieldBinder(burst, setBurst)("rate")}
            />
          </div>
        )}
        {isV5 && (
          <details>
            <summary>Properties</summary>
            <div className="stack">
              <PropertyFields draft={draft} onChange={setDraft} isRequest={mode === "request"}>
                <NumberField
                  label="Topic alias"
                  min={1}
                  max={65_535}
                  {...fieldBinder(draft, setDraft)("topicAlias")}
                />
              </PropertyFields>
            </div>
          </details>
        )}
        <div className="row">
          <button className="primary" disabled={status.phase !== "connected"}>
            <Send /> {VERBS[mode]}
          </button>
          {status.burst?.isSending && (
            <button type="button" onClick={() => dispatch({ type: "stop burst" })}>
              Stop burst
            </button>
          )}
        </div>
        <div ref={results} className="stack tight results">
          {status.published && (
            <div>
              <small>
                <Name>{status.published.topic}</Name> at {clockTime(status.published.time)}
              </small>
              <OutcomeLine outcome={status.published.outcome} />
            </div>
          )}
          {status.burst && (mode === "burst" || status.burst.isSending) && (
            <BurstView burst={status.burst} version={status.settings.version} />
          )}
          {mode === "request" && status.request && <RequestView request={status.request} />}
        </div>
      </Form>
    </section>
  );
}

function RequestView({
  request: { responseTopic, response, milliseconds = 0, failure },
}: {
  request: RequestStatus;
}) {
  const outcome = response ? { ok: true, name: `Response after ${duration(milliseconds / 1000)}` } : failure;
  return (
    <div className="stack tight">
      <OutcomeLine outcome={outcome} waiting={`Waiting on ${responseTopic}`} />
      {response && <PayloadView label="Response" payload={response.payload} size={response.size} />}
    </div>
  );
}
