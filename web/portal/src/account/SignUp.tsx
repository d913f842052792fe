import type { Schema } from "@weirmq/client/api";
import { Form, TextField, fieldBinder } from "@weirmq/client/ui/Fields";
import { useState } from "react";
import { Link, Redirect, useLocation } from "wouter";
import { Submit } from "../common/Forms";
import { makeFirstCredential, showAccount } from "../tabState";
import { api, useApiMutation } from "../queries";
import { NewPasswordField } from "./Password";
import { SignInLayout } from "./SignIn";

export function SignUp({ signInState }: { signInState: Schema["Entrance"] }) {
  const [, navigate] = useLocation();
  const [values, setValues] = useState({ name: "", password: "", invite_code: "" });
  const bind = fieldBinder(values, setValues);
  const signUp = useApiMutation(
    () => api.POST("/api/v1/sign-up", { body: values }),
    async ({ account, broker }) => {
      if (broker) await makeFirstCredential(broker);
      showAccount(signInState, account);
      navigate(broker ? `/brokers/${broker}/connect` : "/", { replace: true });
    },
  );
  if (signInState.account && signUp.isIdle) return <Redirect to="/" replace />;
  return (
    <SignInLayout
      title="Create an account"
      about={
        signInState.sign_up
          ? "Your own MQTT broker, ready at once."
          : "Sign-up is off here. Ask the operator for an account."
      }
    >
      {signInState.sign_up && (
        <Form className="card stack" onSubmit={signUp.mutate}>
          <TextField
            label="Name"
            required
            autoFocus
            autoComplete="username"
            hint="A short name, or your e-mail address."
            error={signUp.errorAt("name")}
            {...bind("name")}
          />
          <NewPasswordField label="Password" error={signUp.errorAt("password")} {...bind("password")} />
          {signInState.needs_invite_code && (
            <TextField
              label="Invite code"
              required
              error={signUp.errorAt("invite_code")}
              {...bind("invite_code")}
            />
          )}
          <Submit change={signUp} fields={["name", "password", "invite_code"]}>
            Create account
          </Submit>
        </Form>
      )}
      <p>
        Have an account? <Link href="/login">Sign in</Link>
      </p>
    </SignInLayout>
  );
}
