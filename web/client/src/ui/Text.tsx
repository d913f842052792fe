import { visible } from "../payload";

/** An untrusted name, escaped and isolated so that it cannot reorder the text around it. */
export function Name({ children }: { children: string }) {
  return <bdi className="name">{visible(children).replace(/\r?\n|\r/g, "\u21B5")}</bdi>;
}

/** Names and values. */
export function DefinitionList({
  pairs,
  label,
}: {
  pairs: readonly (readonly [string, React.ReactNode])[];
  label?: string;
}) {
  return (
    <dl className="facts" aria-label={label}>
      {pairs.map(([name, value], index) => (
        <div key={index}>
          <dt>{visible(name)}</dt>
          <dd>{typeof value === "string" ? visible(value) : value}</dd>
        </div>
      ))}
    </dl>
  );
}

export type Tone = "good" | "warn" | "bad" | "info" | "plain";

export function Badge({ tone = "plain", children }: { tone?: Tone; children: React.ReactNode }) {
  return <span className={`badge ${tone}`}>{children}</span>;
}

export function Notice({ tone = "info", children }: { tone?: Tone; children: React.ReactNode }) {
  return (
    <div className={`notice ${tone}`} role={tone === "bad" ? "alert" : "status"}>
      {children}
    </div>
  );
}

export function Empty(props: { icon?: React.ReactNode; title: string; children?: React.ReactNode }) {
  return (
    <div className="empty">
      {props.icon}
      <strong>{props.title}</strong>
      {props.children}
    </div>
  );
}
