import type { MessageDraft } from "../model";
import {
  AreaField,
  Check,
  NumberField,
  PairsField,
  Select,
  TextField,
  TopicField,
  fieldBinder,
} from "../ui/Fields";

export const QOS_LEVELS = [
  [0, "0"],
  [1, "1"],
  [2, "2"],
] as const;
export const MAX_U32 = 0xffff_ffff;
const ENCODINGS = [
  ["text", "Text"],
  ["hex", "Hex"],
] as const;

interface Props<T extends MessageDraft> {
  draft: T;
  onChange: (draft: T) => void;
}

/** The fields that a publish and a will share in every MQTT version. */
export function DraftFields<T extends MessageDraft>({ draft, onChange }: Props<T>) {
  const bind = fieldBinder<MessageDraft>(draft, (changed) => onChange({ ...draft, ...changed }));
  return (
    <>
      <TopicField
        label="Topic"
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

/** The MQTT 5 properties that a publish and a will share. A request makes its own correlation data. */
export function PropertyFields<T extends MessageDraft>({
  draft,
  onChange,
  isRequest,
  children,
}: Props<T> & { isRequest?: boolean; children: React.ReactNode }) {
  const bind = fieldBinder<MessageDraft>(draft, (changed) => onChange({ ...draft, ...changed }));
  return (
    <>
      <div className="columns">
        <NumberField label="Message expiry (s)" max={MAX_U32} {...bind("messageExpiry")} />
        <TextField label="Content type" {...bind("contentType")} />
        <TopicField
          label="Response topic"
          placeholder={isRequest ? "generated" : undefined}
          {...bind("responseTopic")}
        />
        {children}
        {!isRequest && (
          <>
            <TextField label="Correlation data" className="mono" {...bind("correlationData")} />
            <Select label="Correlation written as" options={ENCODINGS} {...bind("correlationEncoding")} />
          </>
        )}
      </div>
      <Check label="Mark the payload as UTF-8" {...bind("isUtf8")} />
      <PairsField label="User properties" {...bind("userProperties")} />
    </>
  );
}
