/** A connector as its form shows it, and as the API takes it. */

import type { Schema } from "@weirmq/client/api";
import type { Pair } from "@weirmq/client/model";
import { parseHeaders } from "../common/headers";

export type Values = ReturnType<typeof toValues>;
export type Route = Schema["BridgeRoute"];

export const EXAMPLE_URLS = {
  postgres: "postgres://user:password@db.example.com/home",
  http: "https://example.com/hook",
  mqtt: "mqtts://broker.example.com",
};

const toPairs = (named?: Record<string, string> | null): Pair[] => Object.entries(named ?? {});
const orNull = <T>(list: T[]) => (list.length > 0 ? list : null);

function fromPairs(pairs: Pair[]): Record<string, string> | null {
  const given = pairs.filter(([name, template]) => name.trim() || template);
  return orNull(given) && Object.fromEntries(given.map(([name, template]) => [name.trim(), template]));
}

/** Secrets start empty, and then stay as the server has them unless they are in `removedSecrets`. */
export function toValues(one?: Schema["Connector"]) {
  return {
    name: one?.name ?? "",
    type: one?.type ?? "postgres",
    url: one?.url ?? "",
    queue_qos0: one?.queue_qos0 ?? false,
    username: one?.username ?? "",
    ca: one?.ca ?? "",
    certificate: one?.certificate ?? "",
    password: "",
    key: "",
    headers: "",
    secret: "",
    removedSecrets: [] as string[],
    fallback_urls: one?.fallback_urls?.join(" ") ?? "",
    protocol: one?.protocol ?? undefined,
    client_id: one?.client_id ?? "",
    keep_alive: one?.keep_alive ?? undefined,
    max_in_flight: one?.max_in_flight ?? undefined,
    max_packet_size: one?.max_packet_size ?? undefined,
    status_topic: one?.status_topic ?? "",
    out: one ? (one.out ?? []) : [{ filter: "" }],
    in: one?.in ?? [],
    filter: one?.filter ?? "",
    batch_size: one?.batch_size ?? undefined,
    format: one?.format ?? "json",
    measurement: one?.measurement ?? "",
    tags: toPairs(one?.tags),
    fields: toPairs(one?.fields),
    table: one?.table ?? "",
    columns: toPairs(one?.columns),
  };
}

/** `null` takes a member away, and `undefined` leaves it. */
export function toSettings(values: Values): Schema["ConnectorSettings"] {
  const secret = <T>(name: string, given: T) => (values.removedSecrets.includes(name) ? null : given);
  const common = {
    type: values.type,
    url: values.url,
    queue_qos0: values.queue_qos0,
    username: values.username || null,
    password: secret("password", values.password || undefined),
    ca: values.ca || null,
    certificate: values.certificate || null,
    key: secret("key", values.key || undefined),
  };
  if (values.type === "mqtt") {
    return {
      ...common,
      fallback_urls: orNull(values.fallback_urls.split(/[\s,]+/).filter(Boolean)),
      protocol: values.protocol ?? null,
      client_id: values.client_id || null,
      keep_alive: values.keep_alive ?? null,
      max_in_flight: values.max_in_flight ?? null,
      max_packet_size: values.max_packet_size ?? null,
      status_topic: values.status_topic || null,
      out: orNull(values.out),
      in: orNull(values.in),
    };
  }
  const sink = { ...common, filter: values.filter, batch_size: values.batch_size ?? null };
  if (values.type === "postgres")
    return { ...sink, table: values.table || null, columns: fromPairs(values.columns) };
  const isInflux = values.format === "influx";
  return {
    ...sink,
    format: values.format,
    batch_size: values.format === "raw" ? null : sink.batch_size,
    headers: secret("headers", parseHeaders(values.headers)),
    secret: secret("secret", values.secret || undefined),
    measurement: (isInflux && values.measurement) || null,
    tags: isInflux ? fromPairs(values.tags) : null,
    fields: isInflux ? fromPairs(values.fields) : null,
  };
}
