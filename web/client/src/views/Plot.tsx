import { useMemo, useState } from "react";
import { clockTime, plural } from "../format";
import type { Message } from "../model";
import { WHOLE_PAYLOAD, numbersIn } from "../numbers";
import { visible } from "../payload";
import { Select } from "../ui/Fields";

const MAX_POINTS = 1000;
const WIDTH = 600;
const HEIGHT = 100;
const exact = new Intl.NumberFormat("en", { maximumSignificantDigits: 17 });

interface Sample {
  number: number;
  time: number;
  numbers: Map<string, number>;
}

/** Plots a number in one topic's messages, which are given oldest first. It keeps those that the list has dropped. */
export function Plot({ messages }: { messages: Message[] }) {
  const samples = useSamples(messages);
  const [chosen, choose] = useState<string>();
  const fields = useMemo(
    () => [...new Set(samples.flatMap(({ numbers }) => [...numbers.keys()]))],
    [samples],
  );
  const field = chosen ?? fields[0];
  const points = samples.flatMap(({ time, numbers }) => {
    const value = numbers.get(field ?? "");
    return value === undefined ? [] : { time, value };
  });
  const [first] = points;
  const last = points.at(-1);
  if (field === undefined)
    return <p className="muted">This topic has had no number, and no JSON with one.</p>;
  const skipped = samples.length - points.length;
  return (
    <figure className="stack tight plot" aria-label="Plot">
      <figcaption className="row end">
        {fields.some((name) => name !== WHOLE_PAYLOAD) && (
          <Select
            label="Field"
            options={fields.map((name) => [name, visible(name)])}
            value={field}
            onChange={choose}
          />
        )}
        <p>
          {last && <strong>Now {describe(last.value)}. </strong>}
          <small>
            {plural(points.length, "value")}
            {skipped > 0 && `, and ${plural(skipped, "message")} without one`}
          </small>
        </p>
      </figcaption>
      {first && last && <Line points={points} from={first.time} to={last.time} />}
    </figure>
  );
}

/** With every digit, and with an exponent if it is very large or very small. */
function describe(value: number): string {
  const size = Math.abs(value);
  return size >= 1e16 || (size > 0 && size < 1e-6) ? value.toExponential() : exact.format(value);
}

function useSamples(messages: Message[]): Sample[] {
  const [samples, setSamples] = useState<Sample[]>([]);
  const known = samples.at(-1)?.number ?? 0;
  const added = messages.filter(({ number }) => number > known).slice(-MAX_POINTS);
  if (added.length > 0) {
    const parsed = added.map(({ number, time, payload, size }) => ({
      number,
      time,
      // The start of a payload could look like another number.
      numbers: payload.length < size ? new Map<string, number>() : numbersIn(payload),
    }));
    setSamples([...samples, ...parsed].slice(-MAX_POINTS));
  }
  return samples;
}

function Line({ points, from, to }: { points: { time: number; value: number }[]; from: number; to: number }) {
  const values = points.map(({ value }) => value);
  const [low, high] = [Math.min(...values), Math.max(...values)];
  // Halving first keeps the difference of two huge numbers finite.
  const y = (value: number) => HEIGHT * (low === high ? 0.5 : (high / 2 - value / 2) / (high / 2 - low / 2));
  const x = (time: number) => WIDTH * (from === to ? 1 : (time - from) / (to - from));
  const places = points.map(({ time, value }) => `${x(time)} ${y(value)}`);
  return (
    <div className="axes">
      <div className="levels">
        <small>{describe(high)}</small>
        {low < high && <small>{describe(low)}</small>}
      </div>
      <svg viewBox={`0 0 ${WIDTH} ${HEIGHT}`} preserveAspectRatio="none" aria-hidden>
        <path className="grid" d={`M0 0H${WIDTH}M0 ${HEIGHT}H${WIDTH}`} />
        <path className="line" d={`M${places.join("L")}`} />
        <path className="dots" d={places.map((place) => `M${place}h0`).join("")} />
      </svg>
      <div className="row spread">
        <small>{clockTime(from)}</small>
        <small>{clockTime(to)}</small>
      </div>
    </div>
  );
}
