import type { Schema } from "@weirmq/client/api";
import { compactCount, count, duration } from "@weirmq/client/format";
import { ArrowRight } from "lucide-react";
import { Bar, Chart, useReadings } from "../common/Chart";
import { Card } from "../common/Page";

export const REFRESH_MS = 500;
const READINGS = 61;
/** A larger window is drawn as a bar. */
const MAX_SLOTS = 32;

function describeAckTime(seconds?: number | null): string {
  if (seconds == null) return "None yet";
  return seconds < 0.001 ? "Under 1 ms" : duration(seconds);
}

/** A client's queue, the window that it drains through, and the client itself. */
export function FlowControl({ client, readAt }: { client: Schema["Client"]; readAt: number }) {
  const readings = useReadings(client, readAt, READINGS).map(({ reading }) => reading);
  const {
    queued,
    queued_in_groups: inGroups,
    in_flight: inFlight,
    oldest_queued: oldestQueued,
    oldest_in_flight: oldestInFlight,
    ack_time: ackTime,
  } = client;
  const size = client.window ?? 0;
  const tone = size > 0 && inFlight >= size ? "warn" : "info";
  const axis = {
    slots: READINGS,
    format: compactCount,
    ago: (back: number) => (back ? `${duration((back * REFRESH_MS) / 1000)} ago` : "now"),
  };
  return (
    <Card
      title="Flow control"
      about="QoS 1 and 2 messages wait in the queue until the window has a free slot."
    >
      <div className="flow">
        <div role="group" aria-label="Queue">
          <small>Queue</small>
          <strong>{count(queued + inGroups)} waiting</strong>
          {inGroups > 0 && <small>{count(inGroups)} of them in its shared groups</small>}
          <small>
            {oldestQueued != null && queued > 0 ? `the oldest for ${duration(oldestQueued)}` : "\u00A0"}
          </small>
        </div>
        <ArrowRight />
        <div role="group" aria-label="Window" className={`window ${tone}`}>
          <small>Window</small>
          {size <= MAX_SLOTS ? (
            <div className="slots" aria-hidden>
              {Array.from({ length: size }, (_, slot) => (
                <i key={slot} className={slot < inFlight ? "full" : undefined} />
              ))}
            </div>
          ) : (
            <Bar share={inFlight / size} tone={tone} />
          )}
          <small>
            {size > 0 ? `${count(inFlight)} of ${count(size)} in flight` : `${count(inFlight)} in flight`}
          </small>
        </div>
        <ArrowRight />
        <div role="group" aria-label="Acknowledgements">
          <small>Acknowledgements</small>
          <strong>{client.connected ? describeAckTime(ackTime) : "Offline"}</strong>
          <small>
            {oldestInFlight != null ? `the oldest pending for ${duration(oldestInFlight)}` : "\u00A0"}
          </small>
        </div>
      </div>
      <div className="halves">
        <Chart
          label="Queue"
          series={[
            {
              name: "Waiting",
              tone: "second",
              values: readings.map((one) => one.queued + one.queued_in_groups),
            },
          ]}
          {...axis}
        />
        <Chart
          label="Window"
          series={[{ name: "In flight", tone: "first", values: readings.map((one) => one.in_flight) }]}
          {...axis}
        />
      </div>
    </Card>
  );
}
