import type { Schema } from "@weirmq/client/api";
import { Form, TextField } from "@weirmq/client/ui/Fields";
import { Notice } from "@weirmq/client/ui/Text";
import { useState } from "react";
import { Link, useLocation } from "wouter";
import { Submit } from "../common/Forms";
import { api, useApiMutation } from "../queries";
import { showAccount } from "../tabState";
import { useLinkSecret } from "./linkSecret";
import { NewPasswordField } from "./Password";
import { SignInLayout } from "./SignInLayout";

export function ForgotPassword() {
  const [name, setName] = useState("");
  const request = useApiMutation(() => api.POST("/api/v1/password-reset", { body: { name } }));
  return (
    <SignInLayout title="Reset your password">
      {request.isSuccess ? (
        <Notice tone="good">
          If that account has a confirmed address, a link is on its way there. It works for an hour.
        </Notice>
      ) : (
        <Form className="card stack" onSubmit={request.mutate}>
          <TextField
            label="Name or e-mail address"
            required
            autoFocus
            autoComplete="username"
            value={name}
            onChange={setName}
          />
          <Submit change={request}>Send link</Submit>
        </Form>
      )}
      <Link href="/login">Back to signing in</Link>
    </SignInLayout>
  );
}

export function ResetPassword({ signInState }: { signInState: Schema["Entrance"] }) {
  const [, navigate] = useLocation();
  const link = useLinkSecret();
  const [password, setPassword] = useState("");
  const reset = useApiMutation(
    () => api.POST("/api/v1/password-reset/finish", { body: { link, password } }),
    (account) => {
      showAccount(signInState, account);
      navigate("/", { replace: true });
    },
  );
  return (
    <SignInLayout title="Choose a new password" about="Other browsers are signed out. Your API tokens stay.">
      <Form className="card stack" onSubmit={reset.mutate}>
        <NewPasswordField
          label="New password"
          autoFocus
          error={reset.errorAt("password")}
          value={password}
          onChange={setPassword}
        />
        <Submit change={reset} fields={["password"]}>
          Set password
        </Submit>
      </Form>
      <Link href="/forgot-password">Ask for a new link</Link>
    </SignInLayout>
  );
}
