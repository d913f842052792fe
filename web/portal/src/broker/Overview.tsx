import type { Schema } from "@weirmq/client/api";
import { compactCount, bytes, count, duration } from "@weirmq/client/format";
import { Choice } from "@weirmq/client/ui/Fields";
import { Notice } from "@weirmq/client/ui/Text";
import { Link } from "wouter";
import { Chart, Figure } from "../common/Chart";
import { Card } from "../common/Page";
import { api, useApiQuery } from "../queries";
import { useUrlChoice } from "../urlState";
import { Ledger } from "./Ledger";
import { Limits } from "./Limits";

export const LIVE_SECONDS = 60;
const HOUR_MS = 3_600_000;
const RANGES = [
  [0, "Live"],
  [24, "Day"],
  [168, "Week"],
] as const;

type Broker = Schema["Broker"];
type Reading = { at: number; reading: Broker };
type Counter = "messages_published" | "messages_delivered" | "bytes_in" | "bytes_out";

export function Overview({ broker, readings }: { broker: Broker; readings: Reading[] }) {
  const [hours, setHours] = useUrlChoice<number>("hours", RANGES);
  const query = { period: "hour", limit: hours + 1 } as const;
  const params = { path: { broker: broker.name }, query };
  const usage = useApiQuery(
    ["usage", broker.name, hours],
    () => api.GET("/api/v1/brokers/{broker}/usage", { params }),
    30_000,
  );
  const values = (counter: Counter) =>
    hours ? hourly(usage.data?.items ?? [], counter, hours) : rates(readings, counter);
  const axis = {
    slots: (hours || LIVE_SECONDS) + 1,
    ago: (back: number) => (back ? `${duration(back * (hours ? 3600 : 1))} ago` : "now"),
  };
  const per = hours ? "an hour" : "a second";
  const dropped = { name: "Dropped", tone: "third", values: rates(readings, "messages_dropped") } as const;
  return (
    <>
      {broker.access !== "viewer" &&
        broker.sessions + broker.messages_published + broker.retained_messages === 0 && (
          <Notice>
            <p>
              Nothing is connected yet. <Link href="/connect">Connect a device</Link>, or{" "}
              <Link href="/console">try the browser client</Link>.
            </p>
          </Notice>
        )}
      <div className="card figures">
        <Figure label="Connections">{count(broker.connections)}</Figure>
        <Figure label="Subscriptions">{count(broker.subscriptions)}</Figure>
        <Figure label="Retained messages">{count(broker.retained_messages)}</Figure>
        <Figure label="Storage">{bytes(broker.storage)}</Figure>
      </div>
      <Card
        title="Traffic"
        actions={<Choice<number> label="Time range" options={RANGES} value={hours} onChange={setHours} />}
      >
        {hours > 0 && usage.error && (
          <Notice tone="warn">{`${usage.error.message} These charts may be out of date.`}</Notice>
        )}
        <div className="halves">
          <div className="stack tight">
            <h3 className="muted">Messages {per}</h3>
            <Chart
              label={`Messages ${per}`}
              format={(value) => compactCount(Math.round(value * 10) / 10)}
              series={[
                { name: "Published", tone: "first", values: values("messages_published") },
                { name: "Delivered", tone: "second", values: values("messages_delivered") },
                ...(hours || !dropped.values.some(Boolean) ? [] : [dropped]),
              ]}
              {...axis}
            />
          </div>
          <div className="stack tight">
            <h3 className="muted">Bytes {per}</h3>
            <Chart
              label={`Bytes ${per}`}
              format={bytes}
              isBytes
              minTop={100}
              series={[
                { name: "In", tone: "first", values: values("bytes_in") },
                { name: "Out", tone: "second", values: values("bytes_out") },
              ]}
              {...axis}
            />
          </div>
        </div>
      </Card>
      <div className="halves">
        <Limits broker={broker} rate={rates(readings, "messages_published").at(-1) ?? 0} />
        <Ledger broker={broker.name} />
      </div>
    </>
  );
}

/** One rate for each recent second. A gap in polling, as in a hidden tab, is filled with its average. */
function rates(readings: Reading[], counter: Counter | "messages_dropped"): number[] {
  const all = readings.slice(1).flatMap(({ at, reading }, index) => {
    const before = readings[index] as Reading;
    const seconds = (at - before.at) / 1000;
    // A restart of the server resets the counters.
    const rate = Math.max(0, reading[counter] - before.reading[counter]) / seconds;
    return Array<number>(Math.min(Math.round(seconds), LIVE_SECONDS)).fill(rate);
  });
  return all.slice(-LIVE_SECONDS - 1);
}

/** The first row is the current hour. An hour without traffic has no row. */
function hourly(rows: Schema["Usage"][], counter: Counter, hours: number): number[] {
  const byStart = new Map(rows.map((row) => [Date.parse(row.start), row[counter]]));
  const [latest = 0] = byStart.keys();
  return Array.from(
    { length: hours + 1 },
    (_, index) => byStart.get(latest - (hours - index) * HOUR_MS) ?? 0,
  );
}
