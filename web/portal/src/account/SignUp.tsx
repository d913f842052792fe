import type { Schema } from "@weirmq/client/api";
import { Form, TextField, fieldBinder } from "@weirmq/client/ui/Fields";
import { useState } from "react";
import { Link, Redirect, useLocation } from "wouter";
import { Submit } from "../common/Forms";
import { api, useApiMutation } from "../queries";
import { welcome } from "../tabState";
import { NewPasswordField } from "./Password";
import { SignInLayout } from "./SignInLayout";
import { SsoButton } from "./Sso";

interface Props {
  signInState: Schema["Entrance"];
  /** The secret of an invitation to a broker. */
  invitation?: string;
}

export function SignUp({ signInState }: Props) {
  const [wasSignedIn] = useState(!!signInState.account);
  if (wasSignedIn) return <Redirect to="/" replace />;
  return (
    <SignInLayout
      title="Create an account"
      about={
        signInState.sign_up
          ? "Your own MQTT broker, ready at once."
          : "Sign-up is off here. Ask the operator for an account."
      }
    >
      {signInState.sign_up && <SignUpForm signInState={signInState} />}
      <p>
        Have an account? <Link href="/login">Sign in</Link>
      </p>
    </SignInLayout>
  );
}

export function SignUpForm({ signInState, invitation }: Props) {
  const [, navigate] = useLocation();
  const [values, setValues] = useState({ name: "", email: "", password: "", invite_code: "" });
  const bind = fieldBinder(values, setValues);
  const signUp = useApiMutation(
    () => api.POST("/api/v1/sign-up", { body: { ...values, invitation } }),
    async (signedUp) => navigate(await welcome(signInState, signedUp, !!invitation), { replace: true }),
  );
  return (
    <>
      <Form className="card stack" onSubmit={signUp.mutate}>
        <TextField
          label="Name"
          required
          autoFocus
          autoComplete="username"
          hint={signInState.mail ? "A short name to sign in with." : "A short name, or your e-mail address."}
          error={signUp.errorAt("name")}
          {...bind("name")}
        />
        {signInState.mail && (
          <TextField
            label="E-mail address"
            type="email"
            required
            autoComplete="email"
            hint="For resetting your password, and for notices about quotas."
            error={signUp.errorAt("email")}
            {...bind("email")}
          />
        )}
        <NewPasswordField label="Password" error={signUp.errorAt("password")} {...bind("password")} />
        {signInState.needs_invite_code && !invitation && (
          <TextField
            label="Invite code"
            required
            error={signUp.errorAt("invite_code")}
            {...bind("invite_code")}
          />
        )}
        <Submit change={signUp} fields={Object.keys(values)}>
          Create account
        </Submit>
      </Form>
      <SsoButton signInState={signInState} invitation={invitation} />
    </>
  );
}
