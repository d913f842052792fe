import type { Schema } from "@weirmq/client/api";
import { Notice } from "@weirmq/client/ui/Text";
import { useEffect, useState } from "react";
import { Redirect, Route, Switch } from "wouter";
import { Account } from "./account/Account";
import { Accounts } from "./account/Accounts";
import { UnconfirmedEmail, VerifyEmail } from "./account/Email";
import { Join } from "./account/Join";
import { SetPassword } from "./account/Password";
import { ForgotPassword, ResetPassword } from "./account/PasswordReset";
import { SignIn } from "./account/SignIn";
import { SignUp } from "./account/SignUp";
import { SsoReturn } from "./account/Sso";
import { BrokerLayout } from "./broker/BrokerLayout";
import { Brokers } from "./broker/Brokers";
import { Cluster } from "./cluster/Cluster";
import { Sandbox } from "./console/Sandbox";
import { CertificateWarnings } from "./common/CertificateWarnings";
import { Header } from "./common/Header";
import { Loaded, NotFound } from "./common/Page";
import { keepConnections } from "./console/savedConnections";
import { Audit } from "./records/Audit";
import { Usage } from "./records/Usage";
import { forgetAll, hasSignedInHere } from "./tabState";
import { useSignInState } from "./queries";

export function App() {
  const read = useSignInState();
  const name = read.data?.account?.name;
  useEffect(() => {
    // The cleanup runs when this account signs out, or another signs in.
    if (name !== undefined) return forgetAll;
  }, [name]);
  const isKnown = read.data !== undefined;
  useEffect(() => (isKnown ? keepConnections(name ?? "") : undefined), [isKnown, name]);
  return (
    <>
      <a className="skip" href="#main">
        Skip to the content
      </a>
      <Header signInState={read.data} />
      <main id="main">
        {name !== undefined && <AccountChange name={name} />}
        {read.data?.account?.operator && <CertificateWarnings />}
        <Loaded read={read}>
          {(signInState) => (
            <Switch>
              <Route path="/login">
                <SignIn signInState={signInState} />
              </Route>
              <Route path="/sign-up">
                <SignUp signInState={signInState} />
              </Route>
              <Route path="/sso">
                <SsoReturn signInState={signInState} />
              </Route>
              <Route path="/join">
                <Join signInState={signInState} />
              </Route>
              <Route path="/verify-email">
                <VerifyEmail />
              </Route>
              <Route path="/forgot-password">
                <ForgotPassword />
              </Route>
              <Route path="/reset-password">
                <ResetPassword signInState={signInState} />
              </Route>
              <Route path="/sandbox">
                <Sandbox signInState={signInState} />
              </Route>
              <Route>
                {signInState.account ? (
                  <SignedInRoutes key={signInState.account.name} account={signInState.account} />
                ) : (
                  <SignIn signInState={signInState} />
                )}
              </Route>
            </Switch>
          )}
        </Loaded>
      </main>
    </>
  );
}

/** Says so when another window has replaced the account that this one showed. */
function AccountChange({ name }: { name: string }) {
  const [first] = useState(name);
  if (name === first || hasSignedInHere(name)) return null;
  return (
    <Notice tone="warn">
      {`Another window has signed in as ${name}, so this one shows that account now. Nothing that was left unfinished as ${first} has been done.`}
    </Notice>
  );
}

function SignedInRoutes({ account }: { account: Schema["Account"] }) {
  if (!account.has_password && !account.has_sso) return <SetPassword account={account} />;
  return (
    <Switch>
      <Route path="/">
        <UnconfirmedEmail account={account} />
        <Brokers account={account} />
      </Route>
      <Route path="/brokers">
        <Redirect to="/" replace />
      </Route>
      <Route path="/brokers/:name" nest>
        {({ name }) => <BrokerLayout key={name} name={name} account={account} />}
      </Route>
      <Route path="/account">
        <Account account={account} />
      </Route>
      <Route path="/usage">
        <Usage />
      </Route>
      <Route path="/audit">
        <Audit account={account} />
      </Route>
      <Route path="/accounts">{account.operator ? <Accounts /> : <NotFound />}</Route>
      <Route path="/cluster">{account.operator ? <Cluster /> : <NotFound />}</Route>
      <Route>
        <NotFound />
      </Route>
    </Switch>
  );
}
