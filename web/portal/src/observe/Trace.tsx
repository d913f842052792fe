import { ApiError, type Schema, responseBody } from "@weirmq/client/api";
import { clockTime, count, humanize } from "@weirmq/client/format";
import { visible } from "@weirmq/client/payload";
import { Form, NameField, fieldBinder } from "@weirmq/client/ui/Fields";
import { VirtualList } from "@weirmq/client/ui/VirtualList";
import { Badge, Empty, DefinitionList, Name, Notice, type Tone } from "@weirmq/client/ui/Text";
import { Activity, Play, Square } from "lucide-react";
import { useEffect, useState } from "react";
import { api } from "../queries";
import { setUrlParameters, useUrlParameters } from "../urlState";

type Line = Schema["TraceLine"];
interface TraceFilter {
  client: string;
  topic: string;
}

const MAX_LINES = 5000;
const TONES: Record<string, Tone> = {
  in: "info",
  out: "info",
  delivered: "good",
  dropped: "bad",
  refused: "bad",
  queued: "warn",
  skipped: "warn",
};

export function Trace({ broker }: { broker: string }) {
  const parameters = useUrlParameters();
  const filter = { client: parameters.get("client") ?? "", topic: parameters.get("topic") ?? "" };
  return <FilteredTrace key={JSON.stringify(filter)} broker={broker} first={filter} />;
}

function FilteredTrace({ broker, first }: { broker: string; first: TraceFilter }) {
  const [filter, setFilter] = useState(first);
  const [running, setRunning] = useState<TraceFilter | undefined>(first);
  const [isLive, setLive] = useState(false);
  /** Newest first. */
  const [lines, setLines] = useState<Line[]>([]);
  const [paused, setPaused] = useState<Line[]>();
  const [chosen, setChosen] = useState<Line>();
  const [error, setError] = useState<string>();
  useEffect(() => {
    if (!running) return;
    const stop = new AbortController();
    const add = (more: Line[]) => {
      setLive(true);
      setLines((old) => [...more.toReversed(), ...old].slice(0, MAX_LINES));
    };
    readTrace(broker, running, stop.signal, add).catch((cause: Error) => {
      if (stop.signal.aborted) return;
      setError(
        cause instanceof ApiError
          ? cause.message
          : "The connection to the server was lost, so the trace has ended.",
      );
      setRunning(undefined);
    });
    return () => stop.abort();
  }, [broker, running]);
  const start = () => {
    setUrlParameters({ ...filter });
    setLive(false);
    setLines([]);
    setError(undefined);
    setPaused(undefined);
    setChosen(undefined);
    setRunning({ ...filter });
  };
  const bind = fieldBinder(filter, setFilter);
  const shown = paused ?? lines;
  let state = <Badge tone="good">Live</Badge>;
  if (!running) state = <Badge>Stopped</Badge>;
  else if (!isLive) state = <Badge tone="info">Starting</Badge>;
  else if (paused) state = <Badge tone="warn">Paused</Badge>;
  return (
    <>
      <Form className="card row ask" onSubmit={start}>
        <NameField label="Client id" className="mono" placeholder="any" {...bind("client")} />
        <NameField label="Topic filter" className="mono" placeholder="any" {...bind("topic")} />
        <button className="primary">
          <Play /> {running ? "Restart" : "Start"}
        </button>
        <button type="button" disabled={!running} onClick={() => setRunning(undefined)}>
          <Square /> Stop
        </button>
      </Form>
      {error && <Notice tone="bad">{error}</Notice>}
      <div className="card flush browser trace">
        <div className="toolbar" role="status">
          {state}
          {running && paused && <small>New events appear when you scroll back to the top.</small>}
        </div>
        {shown.length === 0 ? (
          <Empty icon={<Activity />} title="No events yet">
            <p>
              Each packet is shown here, with what becomes of each message, also in a client's shared groups.
              The last {count(MAX_LINES)} events are kept.
            </p>
          </Empty>
        ) : (
          <VirtualList
            label="Events, newest first"
            role="listbox"
            items={shown}
            selected={chosen ? shown.indexOf(chosen) : -1}
            onSelect={setChosen}
            onScroll={(isAtTop) => setPaused(isAtTop ? undefined : shown)}
          >
            {({ time, event, client_id, topic, message }) => (
              <>
                <small className="time">{clockTime(time)}</small>
                <span className="event">
                  <Badge tone={TONES[event]}>{event}</Badge>
                </span>
                <span className="topic">
                  <Name>{client_id ?? ""}</Name>
                </span>
                <span className="preview">
                  {visible([topic?.slice(0, 300), message].filter(Boolean).join("  "))}
                </span>
              </>
            )}
          </VirtualList>
        )}
        {chosen && (
          <div className="detail stack tight">
            <DefinitionList
              pairs={Object.entries({
                Time: clockTime(chosen.time),
                Event: humanize(chosen.event),
                Client: chosen.client_id ?? "",
                Topic: chosen.topic ?? "",
              })}
            />
            <p>{visible(chosen.message)}</p>
          </div>
        )}
      </div>
    </>
  );
}

/** Reads the trace stream. It never returns: it throws when the stream fails or ends. */
async function readTrace(
  broker: string,
  { client, topic }: TraceFilter,
  signal: AbortSignal,
  add: (lines: Line[]) => void,
): Promise<never> {
  const params = { path: { broker }, query: { client: client || undefined, topic: topic || undefined } };
  const stream = await responseBody(
    api.GET("/api/v1/brokers/{broker}/trace", { params, signal, parseAs: "stream" }),
  );
  const reader = stream?.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read = await reader?.read(); read?.value !== undefined; read = await reader?.read()) {
    const texts = (rest + read.value).split("\n");
    rest = texts.pop() ?? "";
    add(
      texts
        .map((text) => JSON.parse(text) as Line)
        .filter(({ event }) => event !== "started" && event !== "heartbeat"),
    );
  }
  throw new ApiError(0, "the server has ended the trace");
}
