import type { Schema } from "@weirmq/client/api";
import { bytes, count, exactDuration, humanize } from "@weirmq/client/format";
import { DefinitionList } from "@weirmq/client/ui/Text";
import { Meter } from "../common/Chart";
import { Card, Loaded } from "../common/Page";
import { api, useApiQuery } from "../queries";

type Plan = Schema["Plan"];

export function summarise({
  max_connections,
  messages_per_second,
  max_storage,
  monthly_traffic,
}: Plan): string {
  const limits = [
    max_connections != null && `${count(max_connections)} connections`,
    messages_per_second != null && `${count(messages_per_second)} messages a second`,
    max_storage != null && `${bytes(max_storage)} of storage`,
    monthly_traffic != null && `${bytes(monthly_traffic)} a month`,
  ];
  return `${limits.filter(Boolean).join(", ") || "No limit on connections, rate, storage or traffic"}.`;
}

/** `rate` is the number of publishes in the last second. */
export function Limits({ broker, rate }: { broker: Schema["Broker"]; rate: number }) {
  const path = { broker: broker.name };
  const read = useApiQuery(["plan", broker.plan], () =>
    api.GET("/api/v1/plans/{plan}", { params: { path: { plan: broker.plan } } }),
  );
  const months = useApiQuery(
    ["month", path],
    () => api.GET("/api/v1/brokers/{broker}/usage", { params: { path, query: { limit: 1 } } }),
    5000,
  );
  const params = { path, query: { sort: "queued", limit: 1 } } as const;
  const clients = useApiQuery(
    ["longest queue", path],
    () => api.GET("/api/v1/brokers/{broker}/clients", { params }),
    5000,
  );
  const groups = useApiQuery(
    ["longest group", path],
    () => api.GET("/api/v1/brokers/{broker}/groups", { params }),
    5000,
  );
  const longest = Math.max(clients.data?.items[0]?.queued ?? 0, groups.data?.items[0]?.queued ?? 0);
  const month = months.data?.items[0];
  return (
    <Card title="Usage" about={`Against the limits of the plan ${broker.plan}.`}>
      <Loaded read={read}>
        {(plan) => (
          <>
            <Meter
              label="Connections"
              used={broker.connections}
              limit={plan.max_connections}
              format={count}
            />
            <Meter label="Sessions" used={broker.sessions} limit={plan.max_sessions} format={count} />
            <Meter label="Publishes a second" used={rate} limit={plan.messages_per_second} format={count} />
            <Meter label="Longest queue" used={longest} limit={plan.max_queued_messages} format={count} />
            <Meter
              label="Retained messages"
              used={broker.retained_messages}
              limit={plan.max_retained_messages}
              format={count}
            />
            <Meter label="Storage" used={broker.storage} limit={plan.max_storage} format={bytes} />
            <Meter
              label="Traffic this month"
              used={month ? month.bytes_in + month.bytes_out : 0}
              limit={plan.monthly_traffic}
              format={bytes}
            />
            <details>
              <summary>Limits on each client and message</summary>
              <DefinitionList pairs={clientLimits(plan)} />
            </details>
          </>
        )}
      </Loaded>
    </Card>
  );
}

function clientLimits(plan: Plan): [string, string][] {
  const upTo = (limit: number | null | undefined, format = count) =>
    limit == null ? "no limit" : format(limit);
  const has = (isOn: boolean) => (isOn ? "yes" : "no");
  return [
    ["Packet size", bytes(plan.max_packet_size)],
    ["Publishes a second", upTo(plan.client_messages_per_second)],
    ["Subscriptions", upTo(plan.max_subscriptions)],
    ["Session expiry", upTo(plan.max_session_expiry, exactDuration)],
    ["Receive Maximum", `${count(plan.receive_maximum)}, then ${plan.receive_maximum_exceeded}`],
    ["In flight to a client", upTo(plan.max_in_flight)],
    ["A full queue", humanize(plan.queue_full)],
    ["Topic aliases", count(plan.topic_alias_maximum)],
    ["Highest QoS", String(plan.max_qos)],
    ["Clients per address", upTo(plan.max_connections_per_address)],
    ["Retained age", plan.retain ? upTo(plan.max_retained_age, exactDuration) : "no retain"],
    ["Wildcards", has(plan.wildcards)],
    ["Shared subscriptions", has(plan.shared_subscriptions)],
  ];
}
