import { Check, Form, IconButton, TextField, fieldBinder } from "@weirmq/client/ui/Fields";
import { Notice } from "@weirmq/client/ui/Text";
import { SettingsFields } from "@weirmq/client/views/SettingsFields";
import { FolderOpen, Plug } from "lucide-react";
import type { FileField, Profile, Tls } from "../model";
import { send } from "./host";

const FILES: [FileField, label: string, placeholder: string][] = [
  ["caFile", "CA file", "the public CAs"],
  ["certFile", "Client certificate", "none; PEM, DER or PKCS#12"],
  ["keyFile", "Client key", "in the certificate's file"],
];

interface Props {
  profile: Profile;
  /** Why the last attempt to save it was refused. */
  notice?: string;
  onChange: (profile: Profile) => void;
  onCancel: () => void;
}

export function ProfileForm({ profile, notice, onChange, onCancel }: Props) {
  const bind = fieldBinder(profile, onChange);
  const save = (connects: boolean) => send({ type: "save", profile, connects });
  return (
    <Form className="stack narrow" onSubmit={() => save(true)}>
      <h1>Connection</h1>
      <SettingsFields
        settings={profile.settings}
        onChange={bind("settings").onChange}
        urlHint="mqtt:// for TCP, mqtts:// for TLS, ws:// or wss:// for WebSocket."
      >
        {/^\s*(mqtts|wss|ssl|tls):/i.test(profile.settings.url) && <TlsFields {...bind("tls")} />}
      </SettingsFields>
      {notice && <Notice tone="bad">{notice}</Notice>}
      <div className="row">
        <button className="primary">
          <Plug /> Save and connect
        </button>
        <button type="button" onClick={(event) => event.currentTarget.form?.reportValidity() && save(false)}>
          Save
        </button>
        <button type="button" className="quiet" onClick={onCancel}>
          Cancel
        </button>
      </div>
    </Form>
  );
}

function TlsFields({ value, onChange }: { value: Tls; onChange: (tls: Tls) => void }) {
  const bind = fieldBinder(value, onChange);
  return (
    <fieldset className="stack inset" aria-label="TLS">
      {FILES.map(([field, label, placeholder]) => (
        <div key={field} className="row end nowrap lead">
          <TextField label={label} className="mono" placeholder={placeholder} {...bind(field)} />
          <IconButton label={`Choose: ${label}`} onClick={() => send({ type: "browse", field })}>
            <FolderOpen />
          </IconButton>
        </div>
      ))}
      <div className="columns">
        <TextField label="Key passphrase" type="password" {...bind("passphrase")} />
        <TextField label="Server name" placeholder="the address's host" {...bind("serverName")} />
      </div>
      <Check label="Accept any certificate, which lets anyone pose as the server" {...bind("isUnchecked")} />
    </fieldset>
  );
}
