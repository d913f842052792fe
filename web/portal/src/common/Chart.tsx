import { type PointerEvent, useState } from "react";

const WIDTH = 600;
const HEIGHT = 100;

export interface Series {
  name: string;
  /** Oldest first. They end at the right edge. */
  values: number[];
  tone: "first" | "second" | "third";
}

interface Props {
  label: string;
  series: Series[];
  /** How many values the width holds. */
  slots: number;
  format: (value: number) => string;
  /** The time label for the value that is this many slots before the latest. */
  ago: (slots: number) => string;
  /** The axis reaches at least this far. */
  minTop?: number;
  /** Rounds the axis to powers of 1,024. */
  isBytes?: boolean;
}

/** The legend shows the latest values, or those under the pointer. */
export function Chart({ label, series, slots, format, ago, minTop = 4, isBytes }: Props) {
  const [back, setBack] = useState<number>();
  const top = roundUpAxis(Math.max(minTop, ...series.flatMap(({ values }) => values)), isBytes ? 1024 : 1000);
  const x = (fromEnd: number) => WIDTH * (1 - fromEnd / (slots - 1));
  const point = ({ clientX, currentTarget }: PointerEvent) => {
    const { right, width } = currentTarget.getBoundingClientRect();
    setBack(Math.max(0, Math.round(((right - clientX) / width) * (slots - 1))));
  };
  return (
    <figure className="chart" aria-label={label}>
      <figcaption className="row">
        {series.map(({ name, values, tone }) => (
          <span key={name} className={`legend ${tone}`}>
            {name} <strong>{format(values.at(-1 - (back ?? 0)) ?? 0)}</strong>
          </span>
        ))}
        {back !== undefined && <small>{ago(back)}</small>}
      </figcaption>
      <div className="scale" aria-hidden>
        {[top, top / 2, 0].map((value) => (
          <small key={value}>{format(value)}</small>
        ))}
      </div>
      <svg
        viewBox={`0 0 ${WIDTH} ${HEIGHT}`}
        preserveAspectRatio="none"
        aria-hidden
        onPointerMove={point}
        onPointerLeave={() => setBack(undefined)}
      >
        <path className="grid" d={[0, HEIGHT / 2, HEIGHT].map((y) => `M0 ${y}H${WIDTH}`).join("")} />
        {series.toReversed().map(({ name, values, tone }) => {
          const line = values
            .map((value, index) => `${x(values.length - 1 - index)} ${HEIGHT * (1 - value / top)}`)
            .join("L");
          return (
            values.length > 1 && (
              <g key={name} className={tone}>
                <path className="area" d={`M${line}V${HEIGHT}H${x(values.length - 1)}z`} />
                <path className="line" d={`M${line}`} />
              </g>
            )
          );
        })}
        {back !== undefined && <path className="cursor" d={`M${x(back)} 0V${HEIGHT}`} />}
      </svg>
      <div className="row spread times" aria-hidden>
        <small>{ago(slots - 1)}</small>
        <small>now</small>
      </div>
    </figure>
  );
}

/** Rounds up to a number whose half is also round, for the middle grid line. */
function roundUpAxis(value: number, thousand: number): number {
  const unit = thousand ** Math.floor(Math.log(value) / Math.log(thousand));
  const steps = [2, 4, 6, 10, 20, 40, 60, 100, 200, 400, 600, thousand];
  return unit * (steps.find((step) => step * unit >= value) ?? thousand);
}

/** How much of something is used. Without a limit, there is only the figure. */
export function Meter(props: {
  label: string;
  used: number;
  limit?: number | null;
  format: (value: number) => string;
}) {
  const { label, used, limit, format } = props;
  const share = shareOf(used, limit);
  return (
    <div className="stack meter" role="group" aria-label={label}>
      <div className="row spread nowrap">
        <span>{label}</span>
        <small>
          <strong>{format(used)}</strong> {limit == null ? "(no limit)" : `of ${format(limit)}`}
        </small>
      </div>
      <Bar share={share} tone={toneOf(share)} />
    </div>
  );
}

function shareOf(used: number, limit?: number | null): number {
  if (limit == null) return 0;
  return limit === 0 ? Math.sign(used) : used / limit;
}

function toneOf(share: number): string {
  if (share >= 1) return "bad";
  return share >= 0.8 ? "warn" : "info";
}

export function Bar({ share, tone = "info" }: { share: number; tone?: string }) {
  return (
    <div className={`bar ${tone}`} aria-hidden>
      <div style={{ width: `${Math.min(share, 1) * 100}%`, minWidth: share > 0 ? 3 : 0 }} />
    </div>
  );
}

/** The last `max` results of a polled query, each with its time. */
export function useReadings<T>(reading: T, at: number, max: number): { at: number; reading: T }[] {
  const [readings, setReadings] = useState([{ at, reading }]);
  if (readings.at(-1)?.at !== at) setReadings([...readings, { at, reading }].slice(-max));
  return readings;
}

export function Figure({ label, children }: { label: string; children: string }) {
  return (
    <div className="figure" role="group" aria-label={label}>
      <small>{label}</small>
      <strong>{children}</strong>
    </div>
  );
}
