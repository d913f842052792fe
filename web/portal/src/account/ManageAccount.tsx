import { type Schema, ifMatch } from "@weirmq/client/api";
import { plural } from "@weirmq/client/format";
import { Copyable } from "@weirmq/client/ui/Copy";
import { Dialog } from "@weirmq/client/ui/Dialog";
import { Check, Form, NumberField, Select } from "@weirmq/client/ui/Fields";
import { Notice } from "@weirmq/client/ui/Text";
import { useState } from "react";
import { Confirm, Submit } from "../common/Forms";
import { REBASED, rebasingOnConflict, useEdits } from "../common/useEdits";
import { api, useApiMutation, usePlans } from "../queries";

type Account = Schema["Account"];

const MAX_U32 = 0xffff_ffff;

export function LoginLink({ url }: { url: string }) {
  return (
    <div className="stack tight">
      <Notice tone="good">
        Pass this link on. It works once, within 24 hours, and lets them set a password.
      </Notice>
      <Copyable what="the link" text={url} />
    </div>
  );
}

export function ManageAccount({ account, onClose }: { account: Account; onClose: () => void }) {
  const { name, suspended } = account;
  const params = { path: { account: name }, ...ifMatch(account) };
  const [link, setLink] = useState<string>();
  const patch = (body: Schema["AccountChange"]) => api.PATCH("/api/v1/accounts/{account}", { params, body });
  const resume = useApiMutation(() => patch({ suspended: false }), onClose);
  const resetPassword = () =>
    api.POST("/api/v1/accounts/{account}/login-link", { params, body: { reset_password: true } });
  return (
    <Dialog title={name} onClose={onClose}>
      <div className="stack">
        <LimitsForm account={account} onSaved={onClose} />
        <div className="row ruled">
          {suspended ? (
            <button onClick={() => resume.mutate()}>Resume</button>
          ) : (
            <>
              <Confirm
                verb="Reset password"
                title={`Reset the password of ${name}?`}
                call={resetPassword}
                done={({ url }) => setLink(url)}
              >
                Its password, e-mail address, single sign-on, sign-ins and tokens end now, and you get a link
                to pass on. Its devices stay connected.
              </Confirm>
              <Confirm
                verb="Suspend"
                title={`Suspend ${name}?`}
                call={() => patch({ suspended: true })}
                done={onClose}
              >
                Its connections, sign-ins and tokens end now. Its data stays, and you can resume it.
              </Confirm>
            </>
          )}
          <Confirm
            verb="Delete"
            title={`Delete ${name}?`}
            mustType={name}
            call={() => api.DELETE("/api/v1/accounts/{account}", { params })}
            done={onClose}
          >
            This also deletes {plural(account.brokers, "broker")}, with all that they hold. It cannot be
            undone.
          </Confirm>
        </div>
        {resume.error && <Notice tone="bad">{resume.error.message}</Notice>}
        {link && <LoginLink url={link} />}
      </div>
    </Dialog>
  );
}

function LimitsForm({ account, onSaved }: { account: Account; onSaved: () => void }) {
  const { base, changes, values, setValues, rebase } = useEdits(account, ({ plans, max_brokers }) => ({
    plans,
    max_brokers: max_brokers ?? null,
  }));
  const { plans } = values;
  const path = { account: account.name };
  const save = useApiMutation(
    () =>
      rebasingOnConflict(
        api.PATCH("/api/v1/accounts/{account}", { params: { path, ...ifMatch(base) }, body: changes }),
        () => api.GET("/api/v1/accounts/{account}", { params: { path } }),
        rebase,
      ),
    onSaved,
  );
  const allow = (plan: string, isOn: boolean) => {
    const ticked = isOn ? [...plans, plan] : plans.filter((other) => other !== plan);
    // The first is the default, so a plan that is ticked again goes back to its place.
    const ordered = [...base.plans.filter((one) => ticked.includes(one)), ...ticked];
    setValues({ ...values, plans: [...new Set(ordered)] });
  };
  return (
    <Form onSubmit={save.mutate}>
      <NumberField
        label="Maximum brokers"
        hint="Left empty, the server's setting applies."
        max={MAX_U32}
        value={values.max_brokers ?? undefined}
        onChange={(max) => setValues({ ...values, max_brokers: max ?? null })}
      />
      <fieldset>
        <legend>Plans that it may choose</legend>
        {usePlans().map(({ name }) => (
          <Check
            key={name}
            label={name}
            value={plans.includes(name)}
            onChange={(isOn) => allow(name, isOn)}
          />
        ))}
      </fieldset>
      {plans.length === 0 && (
        <small>Without a plan it can make no more brokers. Those that it has stay.</small>
      )}
      {plans.length > 1 && (
        <Select
          label="Default plan"
          options={plans.toSorted().map((plan) => [plan, plan])}
          value={plans[0] ?? ""}
          onChange={(first) => setValues({ ...values, plans: [...new Set([first, ...plans])] })}
        />
      )}
      <Submit change={save} ifOutdated={REBASED}>
        Save
      </Submit>
    </Form>
  );
}
