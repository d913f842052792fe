import { counted, words } from "@weirmq/client/format";
import { visible } from "@weirmq/client/payload";
import { Check, Form, Select, TextField, binder } from "@weirmq/client/ui/Fields";
import { Badge, Empty, Name, Notice } from "@weirmq/client/ui/Text";
import { QOS_LEVELS } from "@weirmq/client/views/DraftFields";
import { Route } from "lucide-react";
import { useState } from "react";
import { Card, Loaded } from "../common/Page";
import { Table } from "../common/Table";
import { api, usePages } from "../queries";
import { ClientLink } from "./Clients";

interface Question {
  topic: string;
  qos: number;
  retain: boolean;
  publisher?: string;
}

export function Explain({ broker }: { broker: string }) {
  const [given, setGiven] = useState<Question>({ topic: "", qos: 1, retain: false });
  const [asked, setAsked] = useState<{ question: Question; at: number }>();
  const bind = binder(given, setGiven);
  return (
    <>
      <Form
        className="card row end ask"
        onSubmit={() =>
          setAsked({ question: { ...given, publisher: given.publisher || undefined }, at: Date.now() })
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
        <Answer key={asked.at} broker={broker} question={asked.question} />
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

function Answer({ broker, question }: { broker: string; question: Question }) {
  const { read, paging } = usePages(["explain", broker, question], (page) =>
    api.GET("/api/v1/brokers/{broker}/explain", {
      params: { path: { broker }, query: { ...question, ...page } },
    }),
  );
  return (
    <Loaded read={read}>
      {({ refusal, recipients, items }) => (
        <Card title={recipients > 0 ? counted(recipients, "recipient") : "Nobody would get it"}>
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
                cell: (one) => <Badge tone={one.gets ? "good" : "warn"}>{words(one.outcome)}</Badge>,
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
