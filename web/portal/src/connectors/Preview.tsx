import { keepPreviousData, useQuery } from "@tanstack/react-query";
import { type Schema, responseBody } from "@weirmq/client/api";
import { AreaField, TopicField, fieldBinder } from "@weirmq/client/ui/Fields";
import { Notice } from "@weirmq/client/ui/Text";
import { useEffect, useState } from "react";
import { api, useApiQuery } from "../queries";
import { EXAMPLE_URLS, type Values, toSettings } from "./values";

type Example = { topic: string; payload?: string | null; payload_base64?: string | null; client_id?: string };

const TYPING_MS = 400;

/** The value, once it has stopped changing. */
function useSettled(value: string): string {
  const [settled, setSettled] = useState(value);
  useEffect(() => {
    const timer = setTimeout(() => setSettled(value), TYPING_MS);
    return () => clearTimeout(timer);
  }, [value]);
  return settled;
}

interface Props {
  broker: string;
  values: Values;
  /** The message that the connector has lately taken. */
  taken?: Schema["ConnectorMessage"] | null;
}

/** What the form's settings would make of a real message: the connector's last, or else a retained one. */
export function Preview({ broker, values, taken }: Props) {
  const params = { path: { broker } };
  const [route] = values.out;
  const filter =
    (values.type === "mqtt" ? route && (route.local_prefix ?? "") + route.filter : values.filter) || "#";
  const retained = useApiQuery(["an example", broker, filter], () =>
    api.GET("/api/v1/brokers/{broker}/retained", { params: { ...params, query: { filter, limit: 1 } } }),
  ).data?.items[0];
  const [typed, setTyped] = useState<{ topic: string; payload: string }>();
  const real: Example | undefined = taken ?? (retained && { ...retained, client_id: retained.publisher });
  const example: Example = typed ?? real ?? { topic: "" };
  const bind = fieldBinder({ topic: example.topic, payload: example.payload ?? "" }, setTyped);

  const { topic, payload, payload_base64, client_id } = example;
  const message = { topic, client_id, ...(payload == null ? { payload_base64 } : { payload }) };
  // The preview needs neither the far side nor any secret.
  const secrets = { password: "", key: "", headers: "", secret: "" };
  const connector = toSettings({ ...values, ...secrets, url: values.url || EXAMPLE_URLS[values.type] });
  const body = useSettled(JSON.stringify({ connector, ...message }));
  const { data, error } = useQuery({
    queryKey: ["preview", broker, body],
    queryFn: () =>
      responseBody(
        api.POST("/api/v1/brokers/{broker}/connector-preview", {
          params,
          body: JSON.parse(body) as Schema["PreviewRequest"],
        }),
      ),
    enabled: topic !== "",
    placeholderData: keepPreviousData,
    refetchInterval: false,
  });
  const source = taken ? "It has lately taken this message." : "This is a retained message that matches.";
  return (
    <fieldset className="stack tight">
      <legend>Preview</legend>
      <div className="columns">
        <TopicField label="Topic" hint={real && !typed ? source : "Try any message."} {...bind("topic")} />
        <AreaField
          label="Payload"
          className="mono"
          rows={2}
          placeholder={payload == null && real ? "not text" : ""}
          {...bind("payload")}
        />
      </div>
      {topic !== "" && error && <Notice tone="warn">{`In "${error.field}": ${error.message}`}</Notice>}
      {topic !== "" && !error && data?.ok === false && (
        <Notice tone="warn">{`It would not be sent: ${data.text}.`}</Notice>
      )}
      {topic !== "" && !error && data?.ok && (
        <pre className="code" tabIndex={0} aria-label="What is sent">
          {data.text}
        </pre>
      )}
    </fieldset>
  );
}
