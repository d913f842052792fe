import { type Schema, ONLY_IF_NEW, ifMatch } from "@weirmq/client/api";
import { changedFields } from "@weirmq/client/changes";
import { plural } from "@weirmq/client/format";
import { Dialog } from "@weirmq/client/ui/Dialog";
import {
  AreaField,
  Check,
  Choice,
  Form,
  NameField,
  Select,
  TextField,
  fieldBinder,
} from "@weirmq/client/ui/Fields";
import { Submit } from "../common/Forms";
import { PemField } from "../common/PemField";
import { REBASED, rebasingOnConflict, useEdits } from "../common/useEdits";
import { api, useApiMutation } from "../queries";
import { RoleSelect, useRoles } from "./RoleSelect";
import { type Values, toSettings, toValues } from "./authenticatorValues";

type Authenticator = Schema["Authenticator"];

const ROUTE = "/api/v1/brokers/{broker}/authenticators/{name}";
const TYPES = [
  ["x509", "Certificates"],
  ["jwt", "Tokens"],
  ["http", "HTTP hook"],
] as const;
const SUBJECTS = [
  ["cn", "Common name"],
  ["san", "Alternative name"],
] as const;
const KEY_SOURCES = [
  ["jwks_url", "JWKS"],
  ["public_key", "Public key"],
  ["secret", "Secret"],
] as const;
const PINS = [
  [undefined, "Its name, if the role uses %c"],
  [true, "Only its name"],
  [false, "Any"],
] as const;

interface Props {
  broker: string;
  /** The one to edit. Without it, the dialog creates one. */
  authenticator?: Authenticator;
  onClose: () => void;
}

export function AuthenticatorDialog({ broker, onClose, ...props }: Props) {
  const { base: old, values, setValues, rebase } = useEdits(props.authenticator, toValues);
  const bind = fieldBinder(values, setValues);
  const roles = useRoles(broker);
  const path = { broker, name: values.name };
  const create = () => api.PUT(ROUTE, { params: { path, ...ONLY_IF_NEW }, body: toSettings(values) });
  const update = (shown: Authenticator) => {
    const body = changedFields(toSettings(toValues(shown)), toSettings(values));
    const sent = api.PATCH(ROUTE, { params: { path, ...ifMatch(shown) }, body });
    return rebasingOnConflict(sent, () => api.GET(ROUTE, { params: { path } }), rebase);
  };
  const change = useApiMutation(() => (old ? update(old) : create()), onClose);
  const Fields = { x509: CertificateFields, jwt: TokenFields, http: HookFields }[values.type];
  return (
    <Dialog wide title={old ? `Edit the authenticator ${old.name}` : "New authenticator"} onClose={onClose}>
      <Form onSubmit={change.mutate}>
        {!old && (
          <>
            <NameField label="Name" required {...bind("name")} />
            <Choice<Values["type"]> label="Type" options={TYPES} {...bind("type")} />
          </>
        )}
        <Fields values={values} setValues={setValues} old={old} />
        <div className="columns">
          <RoleSelect
            roles={roles}
            hint={
              values.role
                ? "In its rules, %u stands for the device's name."
                : "Clients that bring no rules of their own may do everything in the broker."
            }
            {...bind("role")}
          />
          <Select<boolean | undefined> label="A device's client id" options={PINS} {...bind("pinned")} />
        </div>
        {old && (
          <small>A change to anything but the role, the client id and the CRL disconnects its clients.</small>
        )}
        <Submit
          change={change}
          namesField
          ifOutdated={old ? REBASED : "Choose another name."}
          onCancel={onClose}
        >
          {old ? "Save" : "Create authenticator"}
        </Submit>
      </Form>
    </Dialog>
  );
}

interface FieldsProps {
  values: Values;
  setValues: (values: Values) => void;
  old?: Authenticator;
}

function CertificateFields({ values, setValues, old }: FieldsProps) {
  const bind = fieldBinder(values, setValues);
  const hasCrl = old?.revoked != null;
  return (
    <>
      <PemField label="CA" required hint="Any certificate that it has issued gets in." {...bind("ca")} />
      {!values.removesCrl && (
        <PemField
          label="CRL"
          placeholder={hasCrl ? `unchanged, with ${plural(old.revoked ?? 0, "certificate")}` : "none"}
          hint="The devices on it are disconnected and refused."
          {...bind("crl")}
        />
      )}
      {hasCrl && <Check label="Remove the CRL" {...bind("removesCrl")} />}
      <Select<string> label="A device's name" options={SUBJECTS} {...bind("subject")} />
    </>
  );
}

function TokenFields({ values, setValues, old }: FieldsProps) {
  const bind = fieldBinder(values, setValues);
  const isPublished = values.keySource === "jwks_url";
  const hasSecret = toValues(old).keySource === "secret";
  return (
    <>
      <Choice<Values["keySource"]> label="Keys" options={KEY_SOURCES} {...bind("keySource")} />
      {isPublished && <NameField label="JWKS URL" type="url" required {...bind("jwks_url")} />}
      {values.keySource === "public_key" && <PemField label="Public keys" required {...bind("public_key")} />}
      {values.keySource === "secret" && (
        <TextField
          label="Shared secret"
          type="password"
          autoComplete="new-password"
          required={!hasSecret}
          placeholder={hasSecret ? "unchanged" : undefined}
          {...bind("secret")}
        />
      )}
      <div className="columns">
        <NameField label="Issuer" required={isPublished} hint="What iss must be." {...bind("issuer")} />
        <NameField label="Audience" required={isPublished} hint="What aud must hold." {...bind("audience")} />
        <NameField label="Claim with the device's name" placeholder="sub" {...bind("subject_claim")} />
      </div>
      <Check label="Also admit tokens that never expire" {...bind("allow_no_expiry")} />
      {isPublished && <HostCa {...bind("ca")} />}
    </>
  );
}

function HookFields({ values, setValues, old }: FieldsProps) {
  const bind = fieldBinder(values, setValues);
  const names = old?.header_names ?? [];
  return (
    <>
      <NameField
        label="URL"
        type="url"
        required
        hint="Each login is posted there as JSON, with username, password, clientid and peerhost."
        {...bind("url")}
      />
      {!values.removesHeaders && (
        <AreaField
          label="Headers"
          className="mono"
          rows={2}
          placeholder={names.length > 0 ? `unchanged: ${names.join(", ")}` : "Authorization: Bearer TOKEN"}
          {...bind("headers")}
        />
      )}
      {names.length > 0 && <Check label="Remove the headers" {...bind("removesHeaders")} />}
      <HostCa {...bind("ca")} />
    </>
  );
}

function HostCa(field: { value: string; onChange: (pem: string) => void }) {
  return (
    <details>
      <summary>A private CA for the URL</summary>
      <PemField label="CA of its host" {...field} />
    </details>
  );
}
