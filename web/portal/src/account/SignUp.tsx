import type { Schema } from "@weirmq/client/api";
import { Form, TextField, binder } from "@weirmq/client/ui/Fields";
import { useState } from "react";
import { Link, Redirect, useLocation } from "wouter";
import { Submit } from "../common/Forms";
import { makeFirstCredential } from "../tabState";
import { ENTRANCE, api, queries, useChange } from "../queries";
import { NewPasswordField } from "./Password";
import { Door } from "./SignIn";

export function SignUp({ entrance }: { entrance: Schema["Entrance"] }) {
  const [, navigate] = useLocation();
  const [given, setGiven] = useState({ name: "", password: "", invite_code: "" });
  const bind = binder(given, setGiven);
  const signUp = useChange(
    () => api.POST("/api/v1/sign-up", { body: given }),
    async ({ account, broker }) => {
      if (broker) await makeFirstCredential(broker);
      queries.setQueryData(ENTRANCE, { ...entrance, account });
      navigate(broker ? `/brokers/${broker}/connect` : "/", { replace: true });
    },
  );
  if (entrance.account && signUp.isIdle) return <Redirect to="/" replace />;
  return (
    <Door
      title="Create an account"
      about={
        entrance.sign_up
          ? "Your own MQTT broker, ready at once."
          : "Sign-up is off here. Ask the operator for an account."
      }
    >
      {entrance.sign_up && (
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
          {entrance.needs_invite_code && (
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
    </Door>
  );
}
