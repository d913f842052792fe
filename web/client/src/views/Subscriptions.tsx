import { X } from "lucide-react";
import { useState } from "react";
import type { Action, Subscription, SubscriptionRequest, ConnectionStatus } from "../model";
import {
  Check,
  Form,
  IconButton,
  NumberField,
  PairsField,
  Select,
  NameField,
  fieldBinder,
} from "../ui/Fields";
import { Name } from "../ui/Text";
import { QOS_LEVELS } from "./DraftFields";
import { OutcomeLine } from "./OutcomeLine";

const RETAIN_HANDLING = [
  [0, "0: send retained"],
  [1, "1: only if new"],
  [2, "2: do not send"],
] as const;
const ACK_DELAYS = [
  [0, "At once"],
  [100, "After 100 ms"],
  [500, "After 500 ms"],
  [2000, "After 2 s"],
  [10_000, "After 10 s"],
  [null, "Never"],
] as const;

export function Subscriptions({
  status,
  dispatch,
}: {
  status: ConnectionStatus;
  dispatch: (action: Action) => void;
}) {
  const [filter, setFilter] = useState<SubscriptionRequest>({ filter: "", qos: 1 });
  const bind = fieldBinder(filter, setFilter);
  const isV5 = status.settings.version === "5.0";
  const subscribe = () =>
    dispatch({ type: "subscribe", filter: isV5 ? filter : { filter: filter.filter, qos: filter.qos } });
  return (
    <section className="card stack tight subscriptions" aria-label="Subscribe">
      <h2>Subscribe</h2>
      <Form className="stack tight" onSubmit={subscribe}>
        <div className="row end lead">
          <NameField label="Filter" className="mono" required placeholder="sensors/#" {...bind("filter")} />
          <Select label="QoS" options={QOS_LEVELS} {...bind("qos")} />
          <button disabled={status.phase !== "connected"}>Subscribe</button>
          <Select<number | null>
            label="Acknowledge"
            options={ACK_DELAYS}
            value={status.ackDelay}
            onChange={(milliseconds) => dispatch({ type: "delay acks", milliseconds })}
          />
        </div>
        {status.ackDelay !== 0 && (
          <small>Acknowledging like a slow device: {status.unacknowledged} unacknowledged now.</small>
        )}
        {isV5 && (
          <details>
            <summary>Options</summary>
            <div className="stack">
              <div className="row">
                <Check label="No Local" {...bind("noLocal")} />
                <Check label="Retain As Published" {...bind("retainAsPublished")} />
              </div>
              <div className="columns">
                <Select label="Retain Handling" options={RETAIN_HANDLING} {...bind("retainHandling")} />
                <NumberField label="Identifier" min={1} max={268_435_455} {...bind("identifier")} />
              </div>
              <PairsField label="User properties" {...bind("userProperties")} />
            </div>
          </details>
        )}
      </Form>
      {status.subscriptions.length > 0 && (
        <ul className="entries">
          {status.subscriptions.map((one) => (
            <li key={one.filter}>
              <div className="grow">
                <Name>{one.filter}</Name> <small>{isV5 && describeOptions(one)}</small>
                <SubscriptionState subscription={one} isConnected={status.phase === "connected"} />
              </div>
              <IconButton
                label={`Unsubscribe from ${one.filter}`}
                disabled={one.purpose !== "wanted"}
                onClick={() => dispatch({ type: "unsubscribe", filter: one.filter })}
              >
                <X />
              </IconButton>
            </li>
          ))}
        </ul>
      )}
      {status.unsubscribed && (
        <div>
          <small>
            Unsubscribing from <Name>{status.unsubscribed.filter}</Name>
          </small>
          <OutcomeLine outcome={status.unsubscribed.outcome} />
        </div>
      )}
      {status.hasUnknownSession && (
        <small>
          This session was resumed, and may also have subscriptions from earlier. MQTT cannot list them.
        </small>
      )}
    </section>
  );
}

function SubscriptionState({
  subscription,
  isConnected,
}: {
  subscription: Subscription;
  isConnected: boolean;
}) {
  const { purpose, outcome } = subscription;
  if (purpose === "response") return <p className="muted">For the response to a request.</p>;
  if (purpose === "removed") {
    const rest = isConnected ? "has not confirmed that" : "keeps it in the session until the next Connect";
    return <p className="muted">Removed here. The server {rest}.</p>;
  }
  if (outcome || isConnected) return <OutcomeLine outcome={outcome} />;
  return <p className="muted">It is sent with the next Connect.</p>;
}

export function describeOptions({
  noLocal,
  retainAsPublished,
  retainHandling,
  identifier,
}: Partial<SubscriptionRequest>): string {
  const options = [
    noLocal && "No Local",
    retainAsPublished && "Retain As Published",
    retainHandling && `Retain Handling ${retainHandling}`,
    identifier && `identifier ${identifier}`,
  ];
  return options.filter(Boolean).join(", ");
}
