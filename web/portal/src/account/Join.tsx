/** The page of an invitation's link. */

import type { Schema } from "@weirmq/client/api";
import { Form } from "@weirmq/client/ui/Fields";
import { Notice } from "@weirmq/client/ui/Text";
import { useState } from "react";
import { useLocation } from "wouter";
import { ROLE_RIGHTS } from "../broker/Members";
import { Submit } from "../common/Forms";
import { Loaded } from "../common/Page";
import { api, useApiMutation, useApiQuery } from "../queries";
import { useLinkSecret } from "./linkSecret";
import { SignIn } from "./SignIn";
import { SignInLayout } from "./SignInLayout";
import { SignUpForm } from "./SignUp";

export function Join({ signInState }: { signInState: Schema["Entrance"] }) {
  const [, navigate] = useLocation();
  const [hasAccount, setHasAccount] = useState(false);
  const invitation = useLinkSecret();
  const body = { invitation };
  const read = useApiQuery(["invitation", invitation], () =>
    api.POST("/api/v1/invitation-preview", { body }),
  );
  const join = useApiMutation(
    () => api.POST("/api/v1/account/memberships", { body }),
    ({ broker }) => navigate(`/brokers/${broker}`, { replace: true }),
  );
  const { account } = signInState;
  if (read.error?.status === 403 && !read.data) {
    return (
      <SignInLayout title="This link does not work">
        <Notice tone="bad">{read.error.message}</Notice>
      </SignInLayout>
    );
  }
  if (!account && hasAccount) return <SignIn signInState={signInState} invitation={invitation} />;
  return (
    <Loaded read={read}>
      {({ broker, role, invited_by }) => (
        <SignInLayout
          title={`Join ${broker}`}
          about={`${invited_by} has invited you to this broker. ${ROLE_RIGHTS[role]}`}
        >
          {account ? (
            <Form className="card stack" onSubmit={join.mutate}>
              <Submit change={join}>Join as {account.name}</Submit>
            </Form>
          ) : (
            <>
              <SignUpForm signInState={signInState} invitation={invitation} />
              <button className="quiet" onClick={() => setHasAccount(true)}>
                I have an account
              </button>
            </>
          )}
        </SignInLayout>
      )}
    </Loaded>
  );
}
