import { plural, humanize } from "@weirmq/client/format";
import { visible } from "@weirmq/client/payload";
import { Check, Form, Select, TextField, fieldBinder } from "@weirmq/client/ui/Fields";
import { Badge, Empty, Name, Notice } from "@weirmq/client/ui/Text";
import { QOS_LEVELS } from "@weirmq/client/views/DraftFields";
import { Route } from "lucide-react";
import { useState } from "react";
import { Card, Loaded } from "../common/Page";
import { Table } from "../common/Table";
import { api, usePagedQuery } from "../queries";
import { ClientLink } from "./Clients";

interface ExplainQuery {
  topic: string;
  qos: number;
  retain: boolean;
  publisher?: string;
}

export function Explain({ broker }: { broker: string }) {
  const [values, setValues] = useState<ExplainQuery>({ topic: "", qos: 1, retain: false });
  const [asked, setAsked] = useState<{ question: ExplainQuery; at: number }>();
  const bind = fieldBinder(values, setValues);
  return (
    <>
      <Form
        className="card row end ask"
        onSubmit={() =>
          setAsked({ question: { ...values, publisher: values.publisher || undefined }, at: Date.now() })
        }
      >
        <TextField
          label="Topic"
          className="mono"
          required
          autoFocus
          placeholder="sensors/kitchen"
          {...bind("topic")}
        />
        <TextField label="From client id" className="mono" placeholder="anyone" {...bind("publisher")} />
        <Select<number> label="QoS" options={QOS_LEVELS} {...bind("qos")} />
        <Check label="Retain" {...bind("retain")} />
        <button className="primary">Explain</button>
      </Form>
      {asked ? (
        <ExplainResult key={asked.at} broker={broker} question={asked.question} />
      ) : (
        <div className="card">
          <Empty icon={<Route />} title="Who would get a message?">
            <p>
              Give a topic to see who would get it and at what QoS, and who would not and why. Nothing is
              published.
            </p>
          </Empty>
        </div>
      )}
    </>
  );
}

function ExplainResult({ broker, question }: { broker: string; question: ExplainQuery }) {
  const { read, paging } = usePagedQuery(["explain", broker, question], (page) =>
    api.GET("/api/v1/brokers/{broker}/explain", {
      params: { path: { broker }, query: { ...question, ...page } },
    }),
  );
  return (
    <Loaded read={read}>
      {({ refusal, recipients, items }) => (
        <Card title={recipients > 0 ? plural(recipients, "recipient") : "Nobody would get it"}>
          {refusal && <Notice tone="bad">The publish itself would be refused: {visible(refusal)}.</Notice>}
          <Table
            label="Subscribers"
            items={items}
            id={(one) => `${one.is_group} ${one.name}`}
            paging={paging}
            empty={<p className="muted">No subscription matches this topic, or nearly does.</p>}
            columns={[
              {
                name: "Client or group",
                cell: (one) => (one.is_group ? <Name>{one.name}</Name> : <ClientLink id={one.name} />),
              },
              {
                name: "Outcome",
                cell: (one) => <Badge tone={one.gets ? "good" : "warn"}>{humanize(one.outcome)}</Badge>,
              },
              { name: "Subscription", cell: (one) => <Name>{one.filter}</Name> },
              { name: "Why", kind: "long", cell: (one) => visible(one.message) },
            ]}
          />
        </Card>
      )}
    </Loaded>
  );
}
