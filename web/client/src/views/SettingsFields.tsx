import type { ReactNode } from "react";
import { EMPTY_DRAFT, type ConnectionSettings, asksForPersistence } from "../model";
import { Check, NameField, NumberField, PairsField, Select, TextField, fieldBinder } from "../ui/Fields";
import { DraftFields, MAX_U32, PropertyFields } from "./DraftFields";

const VERSIONS = [
  ["5.0", "MQTT 5"],
  ["3.1.1", "MQTT 3.1.1"],
] as const;

interface Props {
  settings: ConnectionSettings;
  onChange: (settings: ConnectionSettings) => void;
  urlHint: string;
  usernameHint?: string;
  /** Fields about the transport. */
  children?: ReactNode;
}

/** The form for every field of a CONNECT. */
export function SettingsFields({ settings, onChange, urlHint, usernameHint, children }: Props) {
  const bind = fieldBinder(settings, onChange);
  const { will } = settings;
  const isV5 = settings.version === "5.0";
  return (
    <>
      <div className="columns">
        <NameField label="Name" required {...bind("name")} />
        <Select label="Version" options={VERSIONS} {...bind("version")} />
      </div>
      <NameField label="Address" className="mono" required hint={urlHint} {...bind("url")} />
      {children}
      <div className="columns">
        <NameField label="Username" hint={usernameHint} {...bind("username")} />
        <TextField label="Password" type="password" autoComplete="new-password" {...bind("password")} />
        <NameField
          label="Client id"
          className="mono"
          placeholder={settings.cleanStart ? "assigned by the server" : undefined}
          required={!settings.cleanStart}
          {...bind("clientId")}
        />
        <NumberField
          label="Keep Alive (s)"
          max={65_535}
          value={settings.keepAlive}
          onChange={(keepAlive = 0) => onChange({ ...settings, keepAlive })}
        />
        {isV5 && (
          <>
            <NumberField
              label="Receive Maximum"
              min={1}
              max={65_535}
              placeholder="65535"
              {...bind("receiveMaximum")}
            />
            <NumberField
              label="Session expiry (s)"
              max={MAX_U32}
              placeholder="0"
              {...bind("sessionExpiry")}
            />
            <NumberField
              label="Maximum Packet Size"
              min={1}
              max={MAX_U32}
              placeholder="no limit"
              {...bind("maximumPacketSize")}
            />
            <NumberField
              label="Topic Alias Maximum"
              max={65_535}
              placeholder="0"
              {...bind("topicAliasMaximum")}
            />
          </>
        )}
      </div>
      <div className="row">
        <Check label={isV5 ? "Clean Start" : "Clean Session"} {...bind("cleanStart")} />
        {isV5 && <Check label="Request problem information" {...bind("requestProblemInformation")} />}
        {isV5 && <Check label="Request response information" {...bind("requestResponseInformation")} />}
      </div>
      {asksForPersistence(settings) && settings.username && (
        <small>
          The session outlasts the connection. Until it ends, WeirMQ refuses this client id to a device with
          another credential.
        </small>
      )}
      {isV5 && <PairsField label="User properties" {...bind("userProperties")} />}
      <Check
        label="Leave a will"
        value={!!will}
        onChange={(isOn) => onChange({ ...settings, will: isOn ? EMPTY_DRAFT : undefined })}
      />
      {will && (
        <fieldset className="stack inset" aria-label="Will">
          <DraftFields draft={will} onChange={bind("will").onChange} />
          {isV5 && (
            <PropertyFields draft={will} onChange={bind("will").onChange}>
              <NumberField
                label="Will delay (s)"
                max={MAX_U32}
                {...fieldBinder(will, bind("will").onChange)("delay")}
              />
            </PropertyFields>
          )}
        </fieldset>
      )}
    </>
  );
}
