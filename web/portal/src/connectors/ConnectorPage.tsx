import { type Schema, ifMatch } from "@weirmq/client/api";
import { bytes, count, date, duration, plural } from "@weirmq/client/format";
import { DefinitionList, Empty, Name, Notice } from "@weirmq/client/ui/Text";
import { Findings } from "@weirmq/client/views/Findings";
import { SearchX } from "lucide-react";
import { useState } from "react";
import { Link, useLocation } from "wouter";
import { Confirm } from "../common/Forms";
import { Card, Loaded } from "../common/Page";
import { ChangeButton } from "../common/permission";
import { api, useApiMutation, useApiQuery } from "../queries";
import { ConnectorDialog, TYPE_NAMES } from "./ConnectorDialog";
import { REFRESH_MS, StateBadge } from "./Connectors";

type Connector = Schema["Connector"];
type Fact = [name: string, value: string | false | null | undefined];

const ROUTE = "/api/v1/brokers/{broker}/connectors/{name}";

export function ConnectorPage({ broker, name }: { broker: string; name: string }) {
  const read = useApiQuery(
    ["connector", broker, name],
    () => api.GET(ROUTE, { params: { path: { broker, name } } }),
    REFRESH_MS,
  );
  return (
    <Loaded read={read} missing={<Empty icon={<SearchX />} title="No such connector" />}>
      {(connector) => (
        <>
          <Heading broker={broker} connector={connector} />
          {connector.findings.length > 0 && <Findings findings={connector.findings} />}
          <div className="halves">
            <Card title="Messages" about="Counted since the server started.">
              <DefinitionList pairs={given(progress(connector))} />
            </Card>
            <Card title="Settings">
              <DefinitionList pairs={given(settings(connector))} />
            </Card>
          </div>
        </>
      )}
    </Loaded>
  );
}

function Heading({ broker, connector }: { broker: string; connector: Connector }) {
  const [, navigate] = useLocation();
  const [isEditing, setEditing] = useState(false);
  const { name, state, queued } = connector;
  const params = { path: { broker, name }, ...ifMatch(connector) };
  const clientId = `$connector/${name}`;
  const test = useApiMutation(() => api.POST(`${ROUTE}/test`, { params: { path: params.path } }));
  const pause = useApiMutation(() => api.PATCH(ROUTE, { params, body: { paused: state !== "paused" } }));
  const purge = () =>
    api.POST("/api/v1/brokers/{broker}/clients/{client_id}/purge", {
      params: { path: { broker, client_id: clientId } },
    });
  const error = test.error ?? pause.error;
  return (
    <>
      <div className="row spread">
        <div className="row">
          <h2>
            <Name>{name}</Name>
          </h2>
          <StateBadge connector={connector} />
        </div>
        <div className="row">
          <ChangeButton disabled={test.isPending} onClick={() => test.mutate()}>
            Test
          </ChangeButton>
          <ChangeButton onClick={() => pause.mutate()}>
            {state === "paused" ? "Resume" : "Pause"}
          </ChangeButton>
          <ChangeButton onClick={() => setEditing(true)}>Edit</ChangeButton>
          <Link className="button" href={`/trace?${new URLSearchParams({ client: clientId })}`}>
            Trace
          </Link>
          <Confirm verb="Purge" title="Drop its backlog?" call={purge}>
            All that waits is dropped, which just now is {plural(queued, "message")}. This cannot be undone.
          </Confirm>
          <Confirm
            verb="Delete"
            title="Delete this connector?"
            call={() => api.DELETE(ROUTE, { params })}
            done={() => navigate("/connectors")}
          >
            Its backlog is deleted with it, which just now is {plural(queued, "message")}. This cannot be
            undone.
          </Confirm>
        </div>
      </div>
      {error && <Notice tone="bad">{error.message}</Notice>}
      {test.data && (
        <Notice tone={test.data.ok ? "good" : "bad"}>
          {`The test at ${date(test.submittedAt)} ${test.data.ok ? "passed." : "failed:"} ${test.data.text}`}
        </Notice>
      )}
      {isEditing && (
        <ConnectorDialog broker={broker} connector={connector} onClose={() => setEditing(false)} />
      )}
    </>
  );
}

function given(facts: Fact[]): [string, string][] {
  return facts.filter((fact): fact is [string, string] => !!fact[1]);
}

function progress(one: Connector): Fact[] {
  return [
    ["Backlog", `${plural(one.queued, "message")}, ${bytes(one.queued_bytes)}`],
    ["Oldest has waited", one.oldest_queued != null && duration(one.oldest_queued)],
    ["Delivered", count(one.delivered)],
    ["Brought in", one.in && count(one.received)],
    ["Dead letters", count(one.dead_letters)],
    ["Dropped at QoS 0", count(one.dropped_qos0)],
    ["Last error", one.last_error_at ? `${date(one.last_error_at)}: ${one.last_error}` : "None"],
  ];
}

function settings(one: Connector): Fact[] {
  const routes = (list: Connector["in"]) =>
    list
      ?.map(({ filter, local_prefix, remote_prefix }) =>
        local_prefix || remote_prefix
          ? `${local_prefix ?? ""}${filter} here, ${remote_prefix ?? ""}${filter} there`
          : filter,
      )
      .join("; ");
  return [
    ["Type", TYPE_NAMES[one.type]],
    ["URL", [one.url, ...(one.fallback_urls ?? [])].join(", ")],
    ["Filter", one.filter],
    ["Out", routes(one.out)],
    ["In", routes(one.in)],
    ["Format", one.type === "http" && (one.format ?? "json")],
    ["Table", one.type === "postgres" && (one.table ?? "mqtt_messages")],
    ["QoS 0", one.queue_qos0 ? "Queued" : "Forwarded while connected"],
    ["Dead letters go to", `$events/dead-letter/${one.name}`],
  ];
}
