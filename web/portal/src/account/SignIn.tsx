import type { Schema } from "@weirmq/client/api";
import { Form, TextField, fieldBinder } from "@weirmq/client/ui/Fields";
import { useEffect, useEffectEvent, useState } from "react";
import { Link, Redirect, useLocation } from "wouter";
import { Submit } from "../common/Forms";
import { api, useApiMutation } from "../queries";
import { showAccount } from "../tabState";
import { SignInLayout } from "./SignInLayout";
import { SsoButton } from "./Sso";

interface Props {
  signInState: Schema["Entrance"];
  /** The secret of an invitation that the user is about to accept. */
  invitation?: string;
}

export function SignIn({ signInState, invitation }: Props) {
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
    <SignInLayout title="Sign in" about={invitation ? "to accept your invitation" : "to your MQTT brokers"}>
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
      <SsoButton signInState={signInState} invitation={invitation} />
      {signInState.sign_up && !invitation && (
        <p>
          New here? <Link href="/sign-up">Create an account</Link> and get a broker at once.
        </p>
      )}
      {signInState.sandbox && (
        <p>
          Or <Link href="/sandbox">try the public sandbox</Link>, without an account.
        </p>
      )}
      <Help signInState={signInState} />
    </SignInLayout>
  );
}

function Help({ signInState: { mail, contact } }: Props) {
  const isOnServer = ["localhost", "127.0.0.1", "[::1]"].includes(location.hostname);
  return (
    <small>
      {mail ? (
        <>
          <Link href="/forgot-password">Forgotten your password?</Link>{" "}
        </>
      ) : (
        "No password, or forgotten it? "
      )}
      {contact ? (
        <>
          For help, contact <Contact contact={contact} />.
        </>
      ) : mail ? null : isOnServer ? (
        <>
          On this machine, <code>weirmq account login-link</code> makes you a link.
        </>
      ) : (
        "Ask this server's operator for a link."
      )}
    </small>
  );
}

function Contact({ contact }: { contact: string }) {
  if (/^https?:\/\/\S+$/.test(contact)) return <a href={contact}>{contact}</a>;
  if (/^[^\s@:]+@[^\s@]+$/.test(contact)) return <a href={`mailto:${contact}`}>{contact}</a>;
  return contact;
}

function linkSecret(): string {
  return location.pathname === "/login" && location.hash !== "#main" ? location.hash.slice(1) : "";
}
