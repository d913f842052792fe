import type { Schema } from "@weirmq/client/api";
import { Form, TextField, fieldBinder } from "@weirmq/client/ui/Fields";
import { type ReactNode, useEffect, useEffectEvent, useState } from "react";
import { Link, Redirect, useLocation } from "wouter";
import { Submit } from "../common/Forms";
import { useTitle } from "../common/Page";
import { api, useApiMutation } from "../queries";
import { showAccount } from "../tabState";

export function SignInLayout({
  title,
  about,
  children,
}: {
  title: string;
  about?: string;
  children: ReactNode;
}) {
  useTitle(title);
  return (
    <div className="sign-in stack">
      <div>
        <h1>{title}</h1>
        {about && <p className="muted">{about}</p>}
      </div>
      {children}
    </div>
  );
}

export function SignIn({ signInState }: { signInState: Schema["Entrance"] }) {
  const [location, navigate] = useLocation();
  const [values, setValues] = useState({ name: "", password: "" });
  const bind = fieldBinder(values, setValues);
  const signIn = useApiMutation(
    (body: Schema["SignIn"]) => api.POST("/api/v1/sign-in", { body }),
    (account) => {
      showAccount(signInState, account);
      if (location === "/login")
        navigate(account.has_password && account.may_reset_password ? "/account" : "/", { replace: true });
    },
  );
  const { mutate } = signIn;
  const [hasLink] = useState(() => linkSecret() !== "");
  const followLink = useEffectEvent(() => {
    const link = linkSecret();
    if (!link) return;
    history.replaceState(null, "", "/login");
    mutate({ link });
  });
  useEffect(() => {
    const follow = () => followLink();
    follow();
    addEventListener("hashchange", follow);
    return () => removeEventListener("hashchange", follow);
  }, []);
  if (signInState.account && !hasLink && signIn.isIdle) return <Redirect to="/" replace />;
  return (
    <SignInLayout title="Sign in" about="to your MQTT brokers">
      <Form className="card stack" onSubmit={() => mutate(values)}>
        <TextField label="Name" required autoFocus autoComplete="username" {...bind("name")} />
        <TextField
          label="Password"
          type="password"
          required
          autoComplete="current-password"
          {...bind("password")}
        />
        <Submit change={signIn}>Sign in</Submit>
      </Form>
      {signInState.sign_up && (
        <p>
          New here? <Link href="/sign-up">Create an account</Link> and get a broker at once.
        </p>
      )}
      {signInState.sandbox && (
        <p>
          Or <Link href="/sandbox">try the public sandbox</Link>, without an account.
        </p>
      )}
      <small>
        No password, or forgotten it? The operator can make you a link with{" "}
        <code>weirmq account login-link</code>.
      </small>
    </SignInLayout>
  );
}

function linkSecret(): string {
  return location.pathname === "/login" && location.hash !== "#main" ? location.hash.slice(1) : "";
}
