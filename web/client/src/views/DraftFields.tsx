import type { Draft } from "../model";
import { AreaField, Check, NumberField, PairsField, Select, TextField, binder } from "../ui/Fields";

export const QOS_LEVELS = [
  [0, "0"],
  [1, "1"],
  [2, "2"],
] as const;
export const MOST_SECONDS = 0xffff_ffff;
const ENCODINGS = [
  ["text", "Text"],
  ["hex", "Hex"],
] as const;

interface Props<T extends Draft> {
  draft: T;
  onChange: (draft: T) => void;
}

/** What a publish and a will have in common on any version. */
export function DraftFields<T extends Draft>({ draft, onChange }: Props<T>) {
  const bind = binder<Draft>(draft, (changed) => onChange({ ...draft, ...changed }));
  return (
    <>
      <TextField
        label="Topic"
        className="mono"
        required={!draft.topicAlias}
        placeholder="devices/pump/commands"
        {...bind("topic")}
      />
      <AreaField label="Payload" className="mono" rows={3} {...bind("payload")} />
      <div className="row end">
        <Select label="QoS" options={QOS_LEVELS} {...bind("qos")} />
        <Select label="Written as" options={ENCODINGS} {...bind("encoding")} />
        <Check label="Retain" {...bind("retain")} />
      </div>
    </>
  );
}

/** The same for MQTT 5. */
export function PropertyFields<T extends Draft>({
  draft,
  onChange,
  children,
}: Props<T> & { children: React.ReactNode }) {
  const bind = binder<Draft>(draft, (changed) => onChange({ ...draft, ...changed }));
  return (
    <>
      <div className="columns">
        <NumberField label="Message expiry (s)" max={MOST_SECONDS} {...bind("messageExpiry")} />
        <TextField label="Content type" {...bind("contentType")} />
        <TextField label="Response topic" className="mono" {...bind("responseTopic")} />
        {children}
        <TextField label="Correlation data" className="mono" {...bind("correlationData")} />
        <Select label="Correlation written as" options={ENCODINGS} {...bind("correlationEncoding")} />
      </div>
      <Check label="Mark the payload as UTF-8" {...bind("isUtf8")} />
      <PairsField label="User properties" {...bind("userProperties")} />
    </>
  );
}
