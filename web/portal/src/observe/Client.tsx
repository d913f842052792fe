import type { Schema } from "@weirmq/client/api";
import { bytes, count, duration, exactDuration } from "@weirmq/client/format";
import type { SubscriptionRequest } from "@weirmq/client/model";
import { Badge, Empty, DefinitionList, Name } from "@weirmq/client/ui/Text";
import { Findings, History } from "@weirmq/client/views/Findings";
import { describeOptions } from "@weirmq/client/views/Subscriptions";
import { SearchX } from "lucide-react";
import { Link } from "wouter";
import { Drops } from "../broker/Ledger";
import { Confirm } from "../common/Forms";
import { Card, Loaded } from "../common/Page";
import { api, useApiQuery } from "../queries";
import { useUrlParameters } from "../urlState";
import { Presence } from "./Clients";
import { REFRESH_MS, FlowControl } from "./FlowControl";

type Client = Schema["Client"];

export function Client({ broker }: { broker: string }) {
  const id = useUrlParameters().get("id") ?? "";
  const params = { path: { broker, client_id: id } };
  const read = useApiQuery(
    ["client", broker, id],
    () => api.GET("/api/v1/brokers/{broker}/clients/{client_id}", { params }),
    REFRESH_MS,
  );
  const unknown = (
    <Empty icon={<SearchX />} title="No such client">
      <p>
        <Name>{id}</Name> has not tried to connect since the server started, or that was long ago.
      </p>
    </Empty>
  );
  return (
    <Loaded read={read} missing={unknown}>
      {(client) => (
        <>
          <div className="row spread">
            <div className="row">
              <h2>
                <Name>{id}</Name>
              </h2>
              <Presence client={client} />
            </div>
            <Actions broker={broker} client={client} />
          </div>
          <Findings findings={client.findings} />
          {client.has_session && <FlowControl key={id} client={client} readAt={read.dataUpdatedAt} />}
          <div className="halves">
            <div className="stack">
              <Card title="Session">
                <DefinitionList pairs={sessionDetails(client)} />
                {Object.keys(client.dropped).length > 0 && <Drops dropped={client.dropped} />}
              </Card>
              <Subscriptions subscriptions={client.subscriptions ?? []} />
            </div>
            <Card title="History" about="Newest first.">
              <History history={client.history ?? []} />
            </Card>
          </div>
        </>
      )}
    </Loaded>
  );
}

function sessionDetails(client: Client): [string, string][] {
  const { session_expiry: expiry, expires_in: left, keep_alive: keepAlive } = client;
  const all: [string, string | false | null | undefined][] = [
    ["Username", client.anonymous ? "anonymous" : client.username],
    ["Authenticator", client.authenticator],
    ["Address", client.address],
    ["MQTT", client.protocol],
    ["Keep Alive", keepAlive != null && (keepAlive ? exactDuration(keepAlive) : "off")],
    ["Receive Maximum", client.protocol?.startsWith("5") && count(client.receive_maximum ?? 0)],
    ["Session expiry", client.has_session && describeExpiry(expiry)],
    ["Expires in", left != null && duration(left)],
    ["Storage", bytes(client.storage)],
  ];
  return all.filter((pair): pair is [string, string] => !!pair[1]);
}

function describeExpiry(seconds?: number | null): string {
  if (seconds == null) return "never";
  return seconds ? exactDuration(seconds) : "with its connection";
}

function Actions({ broker, client }: { broker: string; client: Client }) {
  const params = { path: { broker, client_id: client.client_id } };
  return (
    <div className="row">
      <Link className="button" href={`/trace?${new URLSearchParams({ client: client.client_id })}`}>
        Trace
      </Link>
      {client.connected && (
        <Confirm
          verb="Kick"
          title="Disconnect this client?"
          call={() => api.POST("/api/v1/brokers/{broker}/clients/{client_id}/kick", { params })}
        >
          It gets DISCONNECT 0x98, and may connect again.
        </Confirm>
      )}
      {client.has_session && (
        <>
          <Confirm
            verb="Purge"
            title="Drop this client's queued messages?"
            call={() => api.POST("/api/v1/brokers/{broker}/clients/{client_id}/purge", { params })}
          >
            Its queued messages are dropped, and counted as purged.
          </Confirm>
          <Confirm
            verb="End session"
            title="End this session?"
            call={() => api.DELETE("/api/v1/brokers/{broker}/clients/{client_id}", { params })}
          >
            The client is disconnected, and loses its subscriptions and queued messages.
          </Confirm>
        </>
      )}
    </div>
  );
}

function Subscriptions({ subscriptions }: { subscriptions: Schema["Subscription"][] }) {
  return (
    <Card title="Subscriptions" about={subscriptions.length === 0 && "It has none."}>
      {subscriptions.length > 0 && (
        <ul className="entries scrolling">
          {subscriptions.map(({ filter, qos, no_local, retain_as_published, retain_handling }) => (
            <li key={filter}>
              <div className="grow">
                <Name>{filter}</Name>{" "}
                <small>
                  {describeOptions({
                    noLocal: no_local,
                    retainAsPublished: retain_as_published,
                    retainHandling: retain_handling as SubscriptionRequest["retainHandling"],
                  })}
                </small>
              </div>
              <Badge>QoS {qos}</Badge>
            </li>
          ))}
        </ul>
      )}
    </Card>
  );
}
