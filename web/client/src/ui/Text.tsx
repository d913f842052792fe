import { visible } from "../payload";

/** An untrusted name, escaped and isolated so that it cannot reorder the text around it. */
export function Name({ children }: { children: string }) {
  return <bdi className="name">{visible(children).replace(/\r?\n|\r/g, "\u21B5")}</bdi>;
}

/** A message from the server, with the commands in backticks as code. What it quotes is left as it is. */
export function Sentence({ children }: { children: string }) {
  const parts = visible(children).split(/("(?:[^"\\]|\\.)*"|`[^`]+`)/);
  return parts.map((part, index) =>
    index % 2 === 1 && part.startsWith("`") ? <code key={index}>{part.slice(1, -1)}</code> : part,
  );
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
      {typeof children === "string" ? (
        <p>
          <Sentence>{children}</Sentence>
        </p>
      ) : (
        children
      )}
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
