import type { Schema } from "@weirmq/client/api";
import { useEffect } from "react";
import { Redirect, Route, Switch } from "wouter";
import { Account } from "./account/Account";
import { Accounts } from "./account/Accounts";
import { SetPassword } from "./account/Password";
import { SignIn } from "./account/SignIn";
import { SignUp } from "./account/SignUp";
import { BrokerFrame } from "./broker/BrokerLayout";
import { Brokers } from "./broker/Brokers";
import { Cluster } from "./cluster/Cluster";
import { Sandbox } from "./console/Sandbox";
import { Header } from "./common/Header";
import { Loaded, NotFound } from "./common/Page";
import { forgetAll } from "./tabState";
import { useEntrance } from "./queries";

export function App() {
  const read = useEntrance();
  const name = read.data?.account?.name;
  useEffect(() => (name === undefined ? undefined : forgetAll), [name]);
  return (
    <>
      <a className="skip" href="#main">
        Skip to the content
      </a>
      <Header entrance={read.data} />
      <main id="main">
        <Loaded read={read}>
          {(entrance) => (
            <Switch>
              <Route path="/login">
                <SignIn entrance={entrance} />
              </Route>
              <Route path="/sign-up">
                <SignUp entrance={entrance} />
              </Route>
              <Route path="/sandbox">
                <Sandbox entrance={entrance} />
              </Route>
              <Route>
                {entrance.account ? (
                  <Inside key={entrance.account.name} account={entrance.account} />
                ) : (
                  <SignIn entrance={entrance} />
                )}
              </Route>
            </Switch>
          )}
        </Loaded>
      </main>
    </>
  );
}

function Inside({ account }: { account: Schema["Account"] }) {
  if (!account.has_password) return <SetPassword account={account} />;
  return (
    <Switch>
      <Route path="/">
        <Brokers account={account} />
      </Route>
      <Route path="/brokers">
        <Redirect to="/" replace />
      </Route>
      <Route path="/brokers/:name" nest>
        {({ name }) => <BrokerFrame key={name} name={name} account={account} />}
      </Route>
      <Route path="/account">
        <Account account={account} />
      </Route>
      <Route path="/accounts">{account.operator ? <Accounts /> : <NotFound />}</Route>
      <Route path="/cluster">{account.operator ? <Cluster /> : <NotFound />}</Route>
      <Route>
        <NotFound />
      </Route>
    </Switch>
  );
}
