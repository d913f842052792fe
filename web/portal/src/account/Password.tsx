import type { Schema } from "@weirmq/client/api";
import { Form, TextField, fieldBinder } from "@weirmq/client/ui/Fields";
import { Notice } from "@weirmq/client/ui/Text";
import { type ComponentProps, useState } from "react";
import { Submit } from "../common/Forms";
import { api, useApiMutation } from "../queries";
import { SignInLayout } from "./SignInLayout";

const BLANK = { current_password: "", password: "" };

export function NewPasswordField(props: ComponentProps<typeof TextField>) {
  return (
    <TextField
      type="password"
      required
      minLength={8}
      autoComplete="new-password"
      hint="At least 8 characters."
      {...props}
    />
  );
}

export function CurrentPasswordField(props: Omit<ComponentProps<typeof TextField>, "label">) {
  return (
    <TextField label="Current password" type="password" required autoComplete="current-password" {...props} />
  );
}

export function PasswordForm({ account, className }: { account: Schema["Account"]; className: string }) {
  const [values, setValues] = useState(BLANK);
  const bind = fieldBinder(values, setValues);
  const change = useApiMutation(
    () => api.POST("/api/v1/account/password", { body: values }),
    () => setValues(BLANK),
  );
  return (
    <Form className={className} onSubmit={change.mutate}>
      {/* For password managers. */}
      <input hidden readOnly autoComplete="username" value={account.name} />
      {!account.may_reset_password && (
        <CurrentPasswordField error={change.errorAt("current_password")} {...bind("current_password")} />
      )}
      <NewPasswordField
        label="New password"
        autoFocus={account.may_reset_password}
        error={change.errorAt("password")}
        {...bind("password")}
      />
      <Submit change={change} fields={Object.keys(BLANK)}>
        Set password
      </Submit>
      {change.isSuccess && (
        <Notice tone="good">Your password is set, and other browsers are signed out.</Notice>
      )}
    </Form>
  );
}

/** The first page after a login link. */
export function SetPassword({ account }: { account: Schema["Account"] }) {
  return (
    <SignInLayout title="Choose a password" about={`From now on you sign in with it, as ${account.name}.`}>
      <PasswordForm account={account} className="card stack" />
    </SignInLayout>
  );
}
