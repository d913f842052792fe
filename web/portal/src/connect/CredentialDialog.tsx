import { type Schema, ifMatch } from "@weirmq/client/api";
import { changedFields } from "@weirmq/client/changes";
import { date } from "@weirmq/client/format";
import { Dialog } from "@weirmq/client/ui/Dialog";
import {
  Check,
  Form,
  NameField,
  NumberField,
  Select,
  TextField,
  fieldBinder,
} from "@weirmq/client/ui/Fields";
import { RoleSelect, useRoles } from "../access/RoleSelect";
import { FIRST_RULE, Rules, ruleFields, usesClientId } from "../access/Rules";
import { PemField } from "../common/PemField";
import { LIFETIMES, Submit } from "../common/Forms";
import { REBASED, rebasingOnConflict, useEdits } from "../common/useEdits";
import { api, useApiMutation } from "../queries";

type Credential = Schema["Credential"];

/** The `lifetime` option that leaves the credential's expiry unchanged. */
const KEEP_EXPIRY = 0;

interface Props {
  broker: string;
  /** The credential to edit. Without it, the dialog creates one. */
  credential?: Credential;
  /** Only the operator may tie a certificate to a credential. */
  isOperator: boolean;
  /** It is also called when a credential has been given another password. */
  onCreated: (credential: Credential) => void;
  onClose: () => void;
}

type Values = ReturnType<typeof toValues>;

function toValues(credential?: Credential) {
  return {
    username: "",
    password: "",
    generatesPassword: false,
    certificate: "",
    role: credential?.role ?? undefined,
    clientId: credential?.pinned ? credential.client_id : "",
    isShared: credential !== undefined && !credential.pinned,
    maxInFlight: credential?.max_in_flight ?? undefined,
    lifetime: (credential?.expires_at ? KEEP_EXPIRY : undefined) as number | undefined,
    hasRules: !!credential?.acl,
    /** They stay here while `hasRules` is off. */
    rules: credential?.acl ?? [FIRST_RULE],
  };
}

function dependsOnClientId({ hasRules, rules, role }: Values, roles: Schema["Role"][]): boolean {
  return (hasRules && usesClientId(rules)) || usesClientId(roles.find(({ name }) => name === role)?.acl);
}

function toFields(values: Values, roles: Schema["Role"][]) {
  return {
    password: values.generatesPassword ? undefined : values.password || undefined,
    certificate: values.certificate || undefined,
    role: values.role ?? null,
    client_id: values.clientId || undefined,
    pinned: values.clientId !== "" || (dependsOnClientId(values, roles) && !values.isShared),
    max_in_flight: values.maxInFlight ?? null,
    acl: values.hasRules ? values.rules : null,
    expires_in: values.lifetime || undefined,
    expires_at: values.lifetime === undefined ? null : undefined,
  };
}

export function CredentialDialog({ broker, isOperator, onCreated, onClose, ...props }: Props) {
  const { base: credential, values, setValues, rebase } = useEdits(props.credential, toValues);
  const bind = fieldBinder(values, setValues);
  const roles = useRoles(broker);
  const isPinnedByRules = dependsOnClientId(values, roles) && !values.isShared;
  const create = () =>
    api.POST("/api/v1/brokers/{broker}/credentials", {
      params: { path: { broker } },
      body: {
        username: values.username || undefined,
        ...toFields(values, roles),
      },
    });
  const update = (shown: Credential) => {
    const path = { broker, username: shown.username };
    const changed = changedFields(toFields(toValues(shown), roles), toFields(values, roles));
    const body = { ...changed, generate_password: values.generatesPassword || undefined };
    return rebasingOnConflict(
      api.PATCH("/api/v1/brokers/{broker}/credentials/{username}", {
        params: { path, ...ifMatch(shown) },
        body,
      }),
      () => api.GET("/api/v1/brokers/{broker}/credentials/{username}", { params: { path } }),
      rebase,
    );
  };
  const change = useApiMutation(
    () => (credential ? update(credential) : create()),
    (saved) => {
      onClose();
      const password = saved.password ?? values.password;
      if (!credential || password) onCreated({ ...saved, password });
    },
  );
  const present = credential?.expires_at ? [[KEEP_EXPIRY, date(credential.expires_at)] as const] : [];
  return (
    <Dialog wide title={credential ? "Edit credential" : "New credential"} onClose={onClose}>
      <Form onSubmit={change.mutate}>
        <div className="columns">
          {!credential && (
            <>
              <NameField
                label="Username"
                placeholder="generated"
                hint={broker !== "default" && `@${broker} is added.`}
                error={change.errorAt("username")}
                {...bind("username")}
              />
              <TextField
                label="Password"
                type="password"
                autoComplete="new-password"
                placeholder="generated"
                error={change.errorAt("password")}
                {...bind("password")}
              />
            </>
          )}
          <NameField
            label="Only this client id"
            className="mono"
            placeholder={isPinnedByRules ? (credential?.client_id ?? "generated") : "any"}
            error={change.errorAt("client_id")}
            {...bind("clientId")}
          />
          <Select<number | undefined>
            label="Expires"
            options={[...present, ...LIFETIMES]}
            {...bind("lifetime")}
          />
          <NumberField
            label="Maximum messages in flight"
            min={1}
            max={65_535}
            placeholder="as the plan allows"
            hint="Like Receive Maximum, for MQTT 3.1.1 devices."
            {...bind("maxInFlight")}
          />
          <RoleSelect roles={roles} hint="Its rules come after those below." {...bind("role")} />
        </div>
        <Check label="Limit it with access rules" {...bind("hasRules")} />
        {values.hasRules && (
          <Rules
            rules={values.rules}
            onChange={bind("rules").onChange}
            errors={ruleFields(values.rules).map(change.errorAt)}
          />
        )}
        {dependsOnClientId(values, roles) && values.clientId === "" && (
          <Check
            label="Share it between devices. Each can then take another's client id, and so its topics"
            {...bind("isShared")}
          />
        )}
        {credential && (
          <details>
            <summary>Change how it logs in</summary>
            <div className="stack">
              <small>Its clients are disconnected, and keep their sessions.</small>
              <Check label="Generate a new password" {...bind("generatesPassword")} />
              {!values.generatesPassword && (
                <TextField
                  label="New password"
                  type="password"
                  autoComplete="new-password"
                  placeholder="unchanged"
                  {...bind("password")}
                />
              )}
              {isOperator && (
                <PemField label="New certificate" placeholder="unchanged" {...bind("certificate")} />
              )}
            </div>
          </details>
        )}
        <Submit
          change={change}
          fields={[...(credential ? [] : ["username", "password"]), "client_id", ...ruleFields(values.rules)]}
          ifOutdated={REBASED}
          onCancel={onClose}
        >
          {credential ? "Save" : "Create credential"}
        </Submit>
      </Form>
    </Dialog>
  );
}
