import { type Schema, ifMatch } from "@weirmq/client/api";
import { plural } from "@weirmq/client/format";
import { Dialog } from "@weirmq/client/ui/Dialog";
import { Form } from "@weirmq/client/ui/Fields";
import { useState } from "react";
import { useLocation } from "wouter";
import { Submit } from "../common/Forms";
import { Card, PageHead } from "../common/Page";
import { api, useApiMutation, useSignInState } from "../queries";
import { EmailCard } from "./Email";
import { CurrentPasswordField, PasswordForm } from "./Password";
import { SsoCard } from "./Sso";
import { Tokens } from "./Tokens";

export function Account({ account }: { account: Schema["Account"] }) {
  const [isDeleting, setDeleting] = useState(false);
  const { mail, sso } = useSignInState().data ?? {};
  const button = (
    <button className="danger" onClick={() => setDeleting(true)}>
      Delete account
    </button>
  );
  return (
    <>
      <PageHead title="Your account" about={`Signed in as ${account.name}`} />
      <Card title="Password">
        <PasswordForm account={account} className="stack narrow" />
      </Card>
      {mail && <EmailCard account={account} />}
      {sso && <SsoCard account={account} provider={sso} />}
      <Tokens account={account} />
      {!account.operator && (
        <Card
          title="Delete this account"
          about="Its brokers go with it, with all that they hold."
          actions={button}
        />
      )}
      {isDeleting && <Deletion account={account} onClose={() => setDeleting(false)} />}
    </>
  );
}

function Deletion(props: { account: Schema["Account"]; onClose: () => void }) {
  const { onClose } = props;
  // The request is about the account as the dialog first described it.
  const [account] = useState(props.account);
  const [, navigate] = useLocation();
  const [password, setPassword] = useState("");
  const change = useApiMutation(
    () =>
      api.DELETE("/api/v1/account", {
        params: ifMatch(account),
        body: { current_password: password || undefined },
      }),
    () => navigate("/"),
  );
  return (
    <Dialog title="Delete your account?" onClose={onClose}>
      <Form onSubmit={change.mutate}>
        <p>
          This deletes {account.name} and {plural(account.brokers, "broker")}, and disconnects every device.
          It cannot be undone.
        </p>
        {!account.may_reset_password && (
          <CurrentPasswordField
            value={password}
            onChange={setPassword}
            error={change.errorAt("current_password")}
          />
        )}
        <Submit change={change} fields={["current_password"]} onCancel={onClose} look="danger">
          Delete account
        </Submit>
      </Form>
    </Dialog>
  );
}
