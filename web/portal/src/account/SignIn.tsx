import type { Schema } from "@weirmq/client/api";
import { Form, TextField, binder } from "@weirmq/client/ui/Fields";
import { type ReactNode, useEffect, useState } from "react";
import { Link, Redirect, useLocation } from "wouter";
import { Submit } from "../common/Forms";
import { useTitle } from "../common/Page";
import { ENTRANCE, api, queries, useChange } from "../queries";

export function Door({ title, about, children }: { title: string; about?: string; children: ReactNode }) {
  useTitle(title);
  return (
    <div className="door stack">
      <div>
        <h1>{title}</h1>
        {about && <p className="muted">{about}</p>}
      </div>
      {children}
    </div>
  );
}

export function SignIn({ entrance }: { entrance: Schema["Entrance"] }) {
  const [location, navigate] = useLocation();
  const [given, setGiven] = useState({ name: "", password: "" });
  const bind = binder(given, setGiven);
  const signIn = useChange(
    (body: Schema["SignIn"]) => api.POST("/api/v1/sign-in", { body }),
    (account) => {
      queries.setQueryData(ENTRANCE, { ...entrance, account });
      if (location === "/login")
        navigate(account.has_password && account.may_reset_password ? "/account" : "/", { replace: true });
    },
  );
  const { mutate } = signIn;
  const [hasLink] = useState(() => linkSecret() !== "");
  useEffect(() => {
    const follow = () => {
      const link = linkSecret();
      if (!link) return;
      history.replaceState(null, "", "/login");
      mutate({ link });
    };
    follow();
    addEventListener("hashchange", follow);
    return () => removeEventListener("hashchange", follow);
  }, [mutate]);
  if (entrance.account && !hasLink && signIn.isIdle) return <Redirect to="/" replace />;
  return (
    <Door title="Sign in" about="to your MQTT brokers">
      <Form className="card stack" onSubmit={() => mutate(given)}>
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
      {entrance.sign_up && (
        <p>
          New here? <Link href="/sign-up">Create an account</Link> and get a broker at once.
        </p>
      )}
      {entrance.sandbox && (
        <p>
          Or <Link href="/sandbox">try the public sandbox</Link>, without an account.
        </p>
      )}
      <small>
        No password, or forgotten it? The operator can make you a link with{" "}
        <code>weirmq account login-link</code>.
      </small>
    </Door>
  );
}

function linkSecret(): string {
  return location.pathname === "/login" && location.hash !== "#main" ? location.hash.slice(1) : "";
}
