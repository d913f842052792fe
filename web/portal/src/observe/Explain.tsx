import type { Schema } from "@weirmq/client/api";
import { humanize, plural } from "@weirmq/client/format";
import {
  Check,
  Form,
  NameField,
  NumberField,
  Select,
  TopicField,
  fieldBinder,
} from "@weirmq/client/ui/Fields";
import { Badge, Empty, Name, Notice, Sentence, type Tone } from "@weirmq/client/ui/Text";
import { QOS_LEVELS } from "@weirmq/client/views/DraftFields";
import { Route } from "lucide-react";
import { useState } from "react";
import { Card, Loaded } from "../common/Page";
import { Table } from "../common/Table";
import { api, queries, usePagedQuery } from "../queries";
import { PAGE_PARAMETER, setUrlParameters, useUrlParameters } from "../urlState";
import { ClientLink } from "./Clients";

const MAX_PAYLOAD_BYTES = 268_435_455;

interface Question {
  topic: string;
  qos: number;
  retain: boolean;
  publisher?: string;
  size?: number;
}

function useQuestion(): Question {
  const parameters = useUrlParameters();
  const size = parameters.get("size");
  return {
    topic: parameters.get("topic") ?? "",
    qos: Number(parameters.get("qos") ?? 1),
    retain: parameters.has("retain"),
    publisher: parameters.get("from") ?? undefined,
    size: size === null ? undefined : Number(size),
  };
}

function ask({ topic, qos, retain, publisher = "", size }: Question): void {
  const values = {
    topic,
    qos: String(qos),
    retain: retain ? "yes" : "",
    from: publisher,
    size: size?.toString() ?? "",
  };
  setUrlParameters({ ...values, [PAGE_PARAMETER]: "" });
  void queries.invalidateQueries({ queryKey: ["explain"] });
}

export function Explain({ broker }: { broker: string }) {
  const question = useQuestion();
  const key = JSON.stringify(question);
  const [typed, setTyped] = useState({ key, values: question });
  const values = typed.key === key ? typed.values : question;
  const bind = fieldBinder(values, (values) => setTyped({ key, values }));
  const submit = () => {
    setTyped({ key, values: question });
    ask(values);
  };
  return (
    <>
      <Form className="card row ask" onSubmit={submit}>
        <TopicField label="Topic" required autoFocus placeholder="sensors/kitchen" {...bind("topic")} />
        <NameField label="From client id" className="mono" placeholder="anyone" {...bind("publisher")} />
        <NumberField label="Payload bytes" max={MAX_PAYLOAD_BYTES} placeholder="typical" {...bind("size")} />
        <Select<number> label="QoS" options={QOS_LEVELS} {...bind("qos")} />
        <Check label="Retain" {...bind("retain")} />
        <button className="primary">Explain</button>
      </Form>
      {question.topic ? (
        <Answer key={key} broker={broker} question={question} />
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

/** Only a message that goes out at once is green. */
function toneOf({ outcome, gets }: Schema["Prospect"]): Tone {
  if (outcome === "sent") return "good";
  return gets || outcome === "near_miss" || outcome === "no_local" ? "warn" : "bad";
}

function Answer({ broker, question }: { broker: string; question: Question }) {
  const { read, paging } = usePagedQuery(["explain", broker, question], (page) =>
    api.GET("/api/v1/brokers/{broker}/explain", {
      params: { path: { broker }, query: { ...question, ...page } },
    }),
  );
  return (
    <Loaded read={read}>
      {({ refusal, assumptions, recipients, items }) => (
        <Card
          title={recipients > 0 ? plural(recipients, "recipient") : "Nobody would get it"}
          about={assumptions.join(" ")}
        >
          {refusal && <Notice tone="bad">{`The publish itself would be refused: ${refusal}.`}</Notice>}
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
              { name: "Outcome", cell: (one) => <Badge tone={toneOf(one)}>{humanize(one.outcome)}</Badge> },
              { name: "QoS", cell: (one) => one.qos },
              { name: "Subscription", cell: (one) => <Name>{one.filter}</Name> },
              { name: "Why", kind: "long", cell: (one) => <Sentence>{one.message}</Sentence> },
            ]}
          />
        </Card>
      )}
    </Loaded>
  );
}
