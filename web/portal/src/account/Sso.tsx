/** Single sign-on: leaving for the provider, and coming back from it. */

import type { Schema } from "@weirmq/client/api";
import { Form } from "@weirmq/client/ui/Fields";
import { Notice } from "@weirmq/client/ui/Text";
import { useEffect, useState } from "react";
import { Link, useLocation } from "wouter";
import { Confirm, Submit } from "../common/Forms";
import { Card } from "../common/Page";
import { api, useApiMutation } from "../queries";
import { welcome } from "../tabState";
import { CurrentPasswordField } from "./Password";
import { SignInLayout } from "./SignInLayout";

/** What this tab keeps while it is at the provider. */
interface Intent {
  invitation?: string;
  /** The page to return to. */
  page?: string;
}

const INTENT_KEY = "single sign-on";

function leaveFor(url: string, intent: Intent): void {
  sessionStorage.setItem(INTENT_KEY, JSON.stringify(intent));
  location.assign(url);
}

export function SsoButton({
  signInState,
  invitation,
}: {
  signInState: Schema["Entrance"];
  invitation?: string;
}) {
  const [path] = useLocation();
  const page = invitation ? `/join#${invitation}` : ["/login", "/sign-up"].includes(path) ? "/" : path;
  const begin = useApiMutation(
    () => api.POST("/api/v1/sso"),
    ({ url }) => leaveFor(url, { invitation, page }),
  );
  if (!signInState.sso) return null;
  return (
    <>
      {begin.error && <Notice tone="bad">{begin.error.message}</Notice>}
      <button onClick={() => begin.mutate()}>Continue with {signInState.sso}</button>
    </>
  );
}

export function SsoReturn({ signInState }: { signInState: Schema["Entrance"] }) {
  const [, navigate] = useLocation();
  const [query] = useState(() => new URLSearchParams(location.search));
  const [{ invitation, page }] = useState(
    () => JSON.parse(sessionStorage.getItem(INTENT_KEY) ?? "{}") as Intent,
  );
  const [code, state] = [query.get("code"), query.get("state") ?? ""];
  const { mutate, error } = useApiMutation(
    (code: string) => api.POST("/api/v1/sso/finish", { body: { code, state, invitation } }),
    async (signedUp) => {
      const first = await welcome(signInState, signedUp, !!invitation);
      navigate(signedUp.broker ? first : (page ?? "/"), { replace: true });
    },
  );
  const [finish] = useState(() => mutate);
  useEffect(() => {
    history.replaceState(null, "", location.pathname);
    sessionStorage.removeItem(INTENT_KEY);
    if (code) finish(code);
  }, [code, finish]);
  // Anyone can make a link to this page, so only a code of the form that OAuth has is shown from it.
  const refusal = /^[a-z_]{1,40}$/.exec(query.get("error") ?? "")?.[0] ?? "no answer";
  const problem = code ? error?.message : `The provider has not signed you in (${refusal}).`;
  return (
    <SignInLayout title={problem ? "You are not signed in" : "Signing in"}>
      {problem && (
        <>
          <Notice tone="bad">{problem}</Notice>
          <Link href={page ?? "/"}>Go back</Link>
        </>
      )}
    </SignInLayout>
  );
}

export function SsoCard({ account, provider }: { account: Schema["Account"]; provider: string }) {
  const [password, setPassword] = useState("");
  const connect = useApiMutation(
    () => api.POST("/api/v1/account/sso", { body: { current_password: password } }),
    ({ url }) => leaveFor(url, { page: "/account" }),
  );
  if (account.has_sso) {
    const disconnect = account.has_password && (
      <Confirm
        verb="Disconnect"
        title={`Disconnect ${provider}?`}
        call={() => api.DELETE("/api/v1/account/sso")}
      >
        You then sign in with your password alone.
      </Confirm>
    );
    return <Card title="Single sign-on" about={`You can sign in with ${provider}.`} actions={disconnect} />;
  }
  return (
    <Card title="Single sign-on" about={`Connect this account, and you can sign in with ${provider}.`}>
      <Form className="stack narrow" onSubmit={connect.mutate}>
        {!account.may_reset_password && (
          <CurrentPasswordField
            value={password}
            onChange={setPassword}
            error={connect.errorAt("current_password")}
          />
        )}
        <Submit change={connect} fields={["current_password"]}>
          Connect {provider}
        </Submit>
      </Form>
    </Card>
  );
}
