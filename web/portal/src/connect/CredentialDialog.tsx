import { type Schema, ifMatch } from "@weirmq/client/api";
import { changedFields } from "@weirmq/client/changes";
import { date } from "@weirmq/client/format";
import { Dialog } from "@weirmq/client/ui/Dialog";
import {
  Check,
  Form,
  IconButton,
  NameField,
  NumberField,
  Select,
  TextField,
  fieldBinder,
} from "@weirmq/client/ui/Fields";
import { ArrowUp, Plus, X } from "lucide-react";
import { LIFETIMES, Submit } from "../common/Forms";
import { REBASED, rebasingOnConflict, useEdits } from "../common/useEdits";
import { api, useApiMutation } from "../queries";

type Credential = Schema["Credential"];
type Rule = Schema["Rule"];

/** The `lifetime` option that leaves the credential's expiry unchanged. */
const KEEP_EXPIRY = 0;
const EFFECTS = [
  ["allow", "Allow"],
  ["deny", "Deny"],
] as const;
const ACTIONS = [
  ["all", "Both"],
  ["publish", "Publish"],
  ["subscribe", "Subscribe"],
] as const;
const FIRST_RULE: Rule = { effect: "allow", action: "all", filter: "devices/%c/#" };

interface Props {
  broker: string;
  /** The credential to edit. Without it, the dialog creates one. */
  credential?: Credential;
  onCreated: (credential: Credential) => void;
  onClose: () => void;
}

type Values = ReturnType<typeof toValues>;

function toValues(credential?: Credential) {
  return {
    username: "",
    password: "",
    clientId: credential?.pinned ? credential.client_id : "",
    isShared: credential !== undefined && !credential.pinned,
    maxInFlight: credential?.max_in_flight ?? undefined,
    lifetime: (credential?.expires_at ? KEEP_EXPIRY : undefined) as number | undefined,
    hasRules: !!credential?.acl,
    /** They stay here while `hasRules` is off. */
    rules: credential?.acl ?? [FIRST_RULE],
  };
}

function usesClientId({ hasRules, rules }: Values): boolean {
  return hasRules && rules.some((rule) => rule.filter.split("/").includes("%c"));
}

function toFields(values: Values) {
  return {
    client_id: values.clientId || undefined,
    pinned: values.clientId !== "" || (usesClientId(values) && !values.isShared),
    max_in_flight: values.maxInFlight ?? null,
    acl: values.hasRules ? values.rules : null,
    expires_in: values.lifetime || undefined,
    expires_at: values.lifetime === undefined ? null : undefined,
  };
}

export function CredentialDialog({ broker, onCreated, onClose, ...props }: Props) {
  const { base: credential, values, setValues, rebase } = useEdits(props.credential, toValues);
  const bind = fieldBinder(values, setValues);
  const isPinnedByRules = usesClientId(values) && !values.isShared;
  const create = () =>
    api.POST("/api/v1/brokers/{broker}/credentials", {
      params: { path: { broker } },
      body: {
        username: values.username || undefined,
        password: values.password || undefined,
        ...toFields(values),
      },
    });
  const update = (shown: Credential) => {
    const path = { broker, username: shown.username };
    const body = changedFields(toFields(toValues(shown)), toFields(values));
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
      if (!credential) onCreated({ ...saved, password: saved.password ?? values.password });
    },
  );
  const present = credential?.expires_at ? [[KEEP_EXPIRY, date(credential.expires_at)] as const] : [];
  const ruleFields = values.rules.map((_, index) => `acl[${index}].filter`);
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
        </div>
        <Check label="Limit it with access rules" {...bind("hasRules")} />
        {values.hasRules && (
          <Rules
            rules={values.rules}
            onChange={bind("rules").onChange}
            errors={ruleFields.map(change.errorAt)}
          />
        )}
        {usesClientId(values) && values.clientId === "" && (
          <Check
            label="Share it between devices. Each can then take another's client id, and so its topics"
            {...bind("isShared")}
          />
        )}
        <Submit
          change={change}
          fields={["username", "password", "client_id", ...ruleFields]}
          ifOutdated={REBASED}
          onCancel={onClose}
        >
          {credential ? "Save" : "Create credential"}
        </Submit>
      </Form>
    </Dialog>
  );
}

function Rules({
  rules,
  onChange,
  errors,
}: {
  rules: Rule[];
  onChange: (rules: Rule[]) => void;
  errors: (string | undefined)[];
}) {
  return (
    <div className="stack tight">
      <small>
        The first rule that matches decides, and no match denies. A level <code>%c</code> stands for the
        client id, and <code>%u</code> for the username.
      </small>
      {rules.map((rule, index) => {
        const bind = fieldBinder(rule, (changed) => onChange(rules.with(index, changed)));
        const without = rules.toSpliced(index, 1);
        return (
          <fieldset key={index} className="rule" aria-label={`Rule ${index + 1}`}>
            <Select<string> label="Effect" options={EFFECTS} {...bind("effect")} />
            <Select<string> label="Action" options={ACTIONS} {...bind("action")} />
            <NameField label="Filter" className="mono" required error={errors[index]} {...bind("filter")} />
            <IconButton
              label="Move up"
              disabled={index === 0}
              onClick={() => onChange(without.toSpliced(index - 1, 0, rule))}
            >
              <ArrowUp />
            </IconButton>
            <IconButton label="Remove" onClick={() => onChange(without)}>
              <X />
            </IconButton>
          </fieldset>
        );
      })}
      <button
        type="button"
        className="quiet start"
        onClick={() => onChange([...rules, { ...FIRST_RULE, filter: "" }])}
      >
        <Plus /> Add a rule
      </button>
    </div>
  );
}
