import { useMemo, useState } from "react";
import { bytes } from "../format";
import { hexDump, isText, prettyJson, toHex, toText, visible } from "../payload";
import { CopyButton } from "../ui/Copy";
import { Choice } from "../ui/Fields";

/** A hex dump is nearly five times the size of its payload, and a page gets slow with megabytes of text. */
const DUMPED_BYTES = 64 << 10;
const VIEWS = [
  ["text", "Text"],
  ["json", "JSON"],
  ["hex", "Hex"],
] as const;

/** `size` is that of the whole payload, which may be more than was kept. */
export function PayloadView({
  payload,
  size,
  label = "Payload",
}: {
  payload: Uint8Array;
  size: number;
  label?: string;
}) {
  const [picked, pick] = useState<"text" | "json" | "hex">();
  const { text, json, defaultView } = useMemo(() => {
    const text = toText(payload);
    const json = prettyJson(text);
    // The cut may have split the last character.
    const isReadable = isText(payload) || (payload.length < size && !text.slice(0, -1).includes("\uFFFD"));
    const unlessJson = isReadable ? "text" : "hex";
    return { text, json, defaultView: json?.includes("\n") ? "json" : unlessJson } as const;
  }, [payload, size]);
  const view = picked ?? defaultView;
  const shown = view === "hex" ? payload.subarray(0, DUMPED_BYTES) : payload;
  const content = useMemo(
    () =>
      view === "hex"
        ? hexDump(payload.subarray(0, DUMPED_BYTES))
        : visible((view === "json" && json) || text),
    [view, payload, json, text],
  );
  const notes = [
    shown.length < size ? `the first ${bytes(shown.length)} of ${bytes(size)}` : bytes(size),
    view === "json" && json === undefined && "not JSON",
  ];
  return (
    <div className="stack tight">
      <div className="row">
        <Choice label="Payload view" options={VIEWS} value={view} onChange={pick} />
        <span className="muted grow">{notes.filter(Boolean).join(", ")}</span>
        <CopyButton what="the payload" text={view === "hex" ? toHex(shown) : text} />
      </div>
      <pre className={view === "hex" ? "code" : "code wrap"} aria-label={label} tabIndex={0}>
        {size === 0 ? <i className="muted">empty</i> : content}
      </pre>
    </div>
  );
}
