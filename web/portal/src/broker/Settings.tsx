import { type Schema, ifMatch } from "@weirmq/client/api";
import { date } from "@weirmq/client/format";
import { Form, Select } from "@weirmq/client/ui/Fields";
import { Notice } from "@weirmq/client/ui/Text";
import { useState } from "react";
import { useLocation } from "wouter";
import { Confirm, Submit } from "../common/Forms";
import { Card } from "../common/Page";
import { forgetBroker } from "../tabState";
import { api, useApiMutation, usePlans } from "../queries";
import { summarise } from "./Limits";
import { Ownership } from "./Ownership";

export function Settings({ broker, account }: { broker: Schema["Broker"]; account: Schema["Account"] }) {
  const [, navigate] = useLocation();
  const { name } = broker;
  const params = { path: { broker: name }, ...ifMatch(broker) };
  // Until the user chooses, the form follows the broker.
  const [choice, setChoice] = useState<{ plan: string; etag: string }>();
  const plan = choice?.plan ?? broker.plan;
  const plans = usePlans();
  const chosen = plans.find((one) => one.name === plan);
  const patch = (body: Schema["BrokerChange"], seen: { etag: string } = broker) =>
    api.PATCH("/api/v1/brokers/{broker}", { params: { ...params, ...ifMatch(seen) }, body });
  const change = useApiMutation(() => patch({ plan }, choice).finally(() => setChoice(undefined)));
  const resume = useApiMutation(() => patch({ suspended: false }));
  const suspension = broker.self_suspended ? (
    <button onClick={() => resume.mutate()}>Resume</button>
  ) : (
    <Confirm verb="Suspend" title={`Suspend ${name}?`} call={() => patch({ suspended: true })}>
      Its clients are disconnected and refused until you resume it.
    </Confirm>
  );
  const leave = () => {
    forgetBroker(name);
    navigate("~/");
  };
  const deletion = (
    <Confirm
      verb="Delete broker"
      title={`Delete ${name}?`}
      mustType={name}
      call={() => api.DELETE("/api/v1/brokers/{broker}", { params })}
      done={leave}
    >
      Its clients are disconnected, and its credentials, sessions and messages are deleted. This cannot be
      undone.
    </Confirm>
  );
  return (
    <>
      <Card title="Plan" about={`This broker was made on ${date(broker.created_at)}.`}>
        {account.operator ? (
          <Form className="stack narrow" onSubmit={change.mutate}>
            <Select
              label="Plan"
              options={plans.map((one) => [one.name, one.name])}
              hint={chosen && summarise(chosen)}
              value={plan}
              onChange={(plan) => setChoice({ plan, etag: broker.etag })}
            />
            <Submit
              change={change}
              ifOutdated="It is shown as it is now. Choose again."
              disabled={plan === broker.plan}
            >
              Change plan
            </Submit>
          </Form>
        ) : (
          <p>
            <strong>{broker.plan}:</strong> {chosen && summarise(chosen)} The operator can move it to another
            plan while it runs.
          </p>
        )}
      </Card>
      {account.operator && (
        <Card
          title="Suspension"
          about="A suspended broker has no connections, and keeps its data."
          actions={suspension}
        >
          <p>The broker itself is {broker.self_suspended ? "suspended" : "not suspended"}.</p>
          {broker.owner_suspended && (
            <Notice tone="warn">
              {`Its owner ${broker.owner} is suspended, so no client can connect in either case until you resume that account.`}
            </Notice>
          )}
          {resume.error && <Notice tone="bad">{resume.error.message}</Notice>}
        </Card>
      )}
      {name !== "default" && <Ownership broker={broker} account={account} />}
      {name !== "default" && broker.access === "owner" && (
        <Card
          title="Delete this broker"
          about={
            broker.owner
              ? "What it has used this month counts against the quota of the account's next broker."
              : "Its name can be used again."
          }
          actions={deletion}
        />
      )}
    </>
  );
}
