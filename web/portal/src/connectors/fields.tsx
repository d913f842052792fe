/** The parts of a connector's form. */

import type { Schema } from "@weirmq/client/api";
import {
  AreaField,
  Check,
  IconButton,
  NameField,
  NumberField,
  PairsField,
  Select,
  TextField,
  fieldBinder,
} from "@weirmq/client/ui/Fields";
import { Plus, X } from "lucide-react";
import { PemField } from "../common/PemField";
import type { Route, Values } from "./values";

const QOS = [0, 1, 2].map((qos) => [qos, `${qos}`] as const);
const FORMATS = [
  ["json", "JSON, in batches"],
  ["raw", "Each payload as it is"],
  ["influx", "InfluxDB's line protocol"],
] as const;
const PROTOCOLS = [
  [undefined, "5, or else 3.1.1"],
  ["5", "5"],
  ["3.1.1", "3.1.1"],
] as const;

interface Props {
  values: Values;
  setValues: (values: Values) => void;
  /** The names of those that the server has. */
  secrets: string[];
}

export function BridgeFields({ values, setValues }: Props) {
  const bind = fieldBinder(values, setValues);
  return (
    <>
      <Routes label="To the far broker" noun="outbound route" {...bind("out")} />
      <Routes label="From the far broker" noun="inbound route" {...bind("in")} />
      <details>
        <summary>Fallbacks, protocol and limits</summary>
        <div className="columns">
          <TextField label="Fallback URLs" hint="With spaces between them." {...bind("fallback_urls")} />
          <Select<Values["protocol"]> label="MQTT" options={PROTOCOLS} {...bind("protocol")} />
          <NameField label="Client id" placeholder="made up" {...bind("client_id")} />
          <NameField
            label="Status topic"
            hint="1 while it is connected, and otherwise 0."
            {...bind("status_topic")}
          />
          <NumberField label="Keep Alive, in seconds" min={1} placeholder="30" {...bind("keep_alive")} />
          <NumberField
            label="Messages in flight"
            min={1}
            placeholder="as announced"
            {...bind("max_in_flight")}
          />
          <NumberField
            label="Largest packet, in bytes"
            min={1}
            placeholder="as announced"
            {...bind("max_packet_size")}
          />
        </div>
      </details>
    </>
  );
}

function Routes(props: { label: string; noun: string; value: Route[]; onChange: (routes: Route[]) => void }) {
  const { label, noun, value: routes, onChange } = props;
  return (
    <fieldset className="stack tight">
      <legend>{label}</legend>
      {routes.map((route, index) => {
        const shown = {
          filter: route.filter,
          qos: route.qos ?? 1,
          local_prefix: route.local_prefix ?? "",
          remote_prefix: route.remote_prefix ?? "",
        };
        const bind = fieldBinder(shown, (changed) => onChange(routes.with(index, changed)));
        return (
          <fieldset key={index} className="route" aria-label={`${noun} ${index + 1}`}>
            <NameField label="Filter" className="mono" placeholder="sensors/#" {...bind("filter")} />
            <Select<number> label="QoS" options={QOS} {...bind("qos")} />
            <NameField label="Prefix here" className="mono" {...bind("local_prefix")} />
            <NameField label="Prefix there" className="mono" {...bind("remote_prefix")} />
            <IconButton label="Remove" onClick={() => onChange(routes.toSpliced(index, 1))}>
              <X />
            </IconButton>
          </fieldset>
        );
      })}
      <button type="button" className="quiet start" onClick={() => onChange([...routes, { filter: "" }])}>
        <Plus /> Add an {noun}
      </button>
    </fieldset>
  );
}

export function PostgresFields({ values, setValues }: Props) {
  const bind = fieldBinder(values, setValues);
  return (
    <>
      <div className="columns">
        <NameField label="Filter" className="mono" required placeholder="sensors/#" {...bind("filter")} />
        <NameField
          label="Table"
          placeholder="mqtt_messages"
          hint="Without columns, it is created."
          {...bind("table")}
        />
        <NumberField label="Rows in a batch" min={1} placeholder="2000" {...bind("batch_size")} />
      </div>
      <PairsField label="Columns" noun="column" {...bind("columns")} />
      <TemplateHelp />
    </>
  );
}

export function HttpFields({ values, setValues, secrets }: Props) {
  const bind = fieldBinder(values, setValues);
  return (
    <>
      <div className="columns">
        <NameField label="Filter" className="mono" required placeholder="sensors/#" {...bind("filter")} />
        <Select<Schema["BodyFormat"]> label="Format" options={FORMATS} {...bind("format")} />
        {values.format !== "raw" && (
          <NumberField
            label="Messages in a batch"
            min={1}
            placeholder={values.format === "json" ? "500" : "5000"}
            {...bind("batch_size")}
          />
        )}
        <SecretField label="Signing secret" isSet={secrets.includes("secret")} {...bind("secret")} />
      </div>
      <AreaField
        label="Headers"
        className="mono"
        rows={2}
        placeholder={secrets.includes("headers") ? "unchanged" : "Authorization: Bearer TOKEN"}
        {...bind("headers")}
      />
      {values.format === "influx" && (
        <>
          <NameField label="Measurement" className="mono" placeholder="mqtt" {...bind("measurement")} />
          <PairsField label="Tags, in place of the topic" noun="tag" {...bind("tags")} />
          <PairsField
            label="Fields, in place of all values in the payload"
            noun="field"
            {...bind("fields")}
          />
          <TemplateHelp />
        </>
      )}
    </>
  );
}

export function LoginFields({ values, setValues, secrets }: Props) {
  const bind = fieldBinder(values, setValues);
  const remove = (name: string, removes: boolean) => {
    const others = values.removedSecrets.filter((other) => other !== name);
    bind("removedSecrets").onChange(removes ? [...others, name] : others);
  };
  return (
    <details>
      <summary>Login and TLS</summary>
      <div className="stack">
        <div className="columns">
          <NameField label="Username" {...bind("username")} />
          <SecretField label="Password" isSet={secrets.includes("password")} {...bind("password")} />
        </div>
        <PemField label="CA of the far side" placeholder="the system's" {...bind("ca")} />
        <PemField label="Client certificate" placeholder="none" {...bind("certificate")} />
        <PemField
          label="Its key"
          placeholder={secrets.includes("key") ? "unchanged" : "none"}
          {...bind("key")}
        />
        {secrets.map((name) => (
          <Check
            key={name}
            label={`Remove the ${name}`}
            value={values.removedSecrets.includes(name)}
            onChange={(removes) => remove(name, removes)}
          />
        ))}
      </div>
    </details>
  );
}

function SecretField({
  isSet,
  ...field
}: {
  label: string;
  isSet: boolean;
  value: string;
  onChange: (text: string) => void;
}) {
  return (
    <TextField
      type="password"
      autoComplete="new-password"
      placeholder={isSet ? "unchanged" : "none"}
      {...field}
    />
  );
}

function TemplateHelp() {
  const examples = [
    "id",
    "time",
    "topic",
    "topic.2",
    "client_id",
    "payload",
    "payload/celsius",
    "property.NAME",
  ];
  return (
    <small>
      A value is a template, with any of{" "}
      {examples.map((name) => (
        <span key={name}>
          <code>{`\${${name}}`}</code>,{" "}
        </span>
      ))}
      and with a <code>?</code> before the brace if it may be missing.
    </small>
  );
}
