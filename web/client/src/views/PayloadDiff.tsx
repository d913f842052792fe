import { type Change, diffLines } from "diff";
import { useMemo } from "react";
import { bytes, clockTime } from "../format";
import type { Message } from "../model";
import { hexDump, isText, prettyJson, toText, visible } from "../payload";

/** Comparing takes time in proportion to the size times the number of changes. */
const MAX_COMPARED_BYTES = 64 << 10;
const MAX_CHANGED_LINES = 1000;
/** The unchanged lines that are shown on either side of a change. */
const CONTEXT_LINES = 3;

/** The lines that differ between two payloads: as indented JSON, as text, or else as a hex dump. */
export function PayloadDiff({ previous, last }: { previous: Message; last: Message }) {
  const isWhole = [previous, last].every(
    ({ payload, size }) => payload.length === size && size <= MAX_COMPARED_BYTES,
  );
  const limit = isWhole
    ? Infinity
    : Math.min(previous.payload.length, last.payload.length, MAX_COMPARED_BYTES);
  const changes = useMemo(
    () => compare(previous.payload.subarray(0, limit), last.payload.subarray(0, limit)),
    [previous.payload, last.payload, limit],
  );
  const isSame = changes?.every(({ added, removed }) => !added && !removed);
  return (
    <div className="stack tight">
      <small>
        From {clockTime(previous.time)} ({bytes(previous.size)}) to {clockTime(last.time)} ({bytes(last.size)}
        ).
        {!isWhole && ` Only the first ${bytes(limit)} are compared.`}
      </small>
      {!changes && <p>The two differ in more than {MAX_CHANGED_LINES} lines.</p>}
      {isSame && <p>No difference.</p>}
      {changes && !isSame && (
        <pre className="code wrap diff" aria-label="Changes" tabIndex={0}>
          {changes.map((change, index) => (
            <Lines key={index} change={change} />
          ))}
        </pre>
      )}
    </div>
  );
}

function compare(before: Uint8Array, after: Uint8Array): Change[] | undefined {
  const [old, fresh] =
    isText(before) && isText(after)
      ? asText(toText(before), toText(after))
      : [hexDump(before), hexDump(after)];
  return diffLines(`${old}\n`, `${fresh}\n`, { maxEditLength: MAX_CHANGED_LINES });
}

/** Indenting would hide a change that is only in white space. */
function asText(before: string, after: string): [string, string] {
  const [old, fresh] = [prettyJson(before), prettyJson(after)];
  return old !== undefined && fresh !== undefined && old !== fresh ? [old, fresh] : [before, after];
}

function Lines({ change: { value, added, removed } }: { change: Change }) {
  const lines = visible(value).replaceAll("\r", "\\r").slice(0, -1).split("\n");
  const marked = (mark: string, shown = lines) => shown.map((line) => `${mark} ${line}\n`).join("");
  if (added) return <ins>{marked("+")}</ins>;
  if (removed) return <del>{marked("-")}</del>;
  if (lines.length <= 2 * CONTEXT_LINES + 1) return marked(" ");
  return marked(" ", [...lines.slice(0, CONTEXT_LINES), "\u22EF", ...lines.slice(-CONTEXT_LINES)]);
}
