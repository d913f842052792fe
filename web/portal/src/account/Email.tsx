/** An account's e-mail address. */

import type { Schema } from "@weirmq/client/api";
import { Form, TextField, fieldBinder } from "@weirmq/client/ui/Fields";
import { Notice } from "@weirmq/client/ui/Text";
import { useState } from "react";
import { Link } from "wouter";
import { Submit } from "../common/Forms";
import { Card } from "../common/Page";
import { api, useApiMutation } from "../queries";
import { useLinkSecret } from "./linkSecret";
import { CurrentPasswordField } from "./Password";
import { SignInLayout } from "./SignInLayout";

export function EmailCard({ account }: { account: Schema["Account"] }) {
  const { email, pending_email } = account;
  const [values, setValues] = useState({ email: pending_email ?? email ?? "", current_password: "" });
  const bind = fieldBinder(values, setValues);
  const change = useApiMutation(
    () => api.POST("/api/v1/account/email", { body: { ...values, email: values.email.trim() || undefined } }),
    () => setValues({ ...values, current_password: "" }),
  );
  const about = email
    ? `Links to reset your password, and notices about quotas, go to ${email}.`
    : "Without a confirmed address, you cannot reset your password and get no notices about quotas.";
  return (
    <Card title="E-mail" about={about}>
      {pending_email && <Notice>{`Follow the link that was sent to ${pending_email}.`}</Notice>}
      <Form className="stack narrow" onSubmit={change.mutate}>
        <TextField
          label="E-mail address"
          type="email"
          required={!email}
          autoComplete="email"
          error={change.errorAt("email")}
          {...bind("email")}
        />
        {!account.may_reset_password && (
          <CurrentPasswordField error={change.errorAt("current_password")} {...bind("current_password")} />
        )}
        <Submit change={change} fields={Object.keys(values)} disabled={values.email === email}>
          {email && values.email === "" ? "Remove address" : "Send link"}
        </Submit>
      </Form>
    </Card>
  );
}

export function UnconfirmedEmail({ account: { email, pending_email } }: { account: Schema["Account"] }) {
  if (email || !pending_email) return null;
  return <Notice>{`Confirm your address with the link that was sent to ${pending_email}.`}</Notice>;
}

/** It waits for a click, because mail filters open the links that they find. */
export function VerifyEmail() {
  const link = useLinkSecret();
  const verify = useApiMutation(() => api.POST("/api/v1/verify-email", { body: { link } }));
  return (
    <SignInLayout title="Confirm your e-mail address">
      {verify.data ? (
        <>
          <Notice tone="good">{`${verify.data.email} is now the address of the account ${verify.data.account}.`}</Notice>
          <Link href="/">Go to your brokers</Link>
        </>
      ) : (
        <Form className="card stack" onSubmit={verify.mutate}>
          <p>Do so only if the account that the mail names is yours.</p>
          <Submit change={verify}>Confirm address</Submit>
        </Form>
      )}
    </SignInLayout>
  );
}
