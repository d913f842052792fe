import { count } from "@weirmq/client/format";
import { Badge, DefinitionList, Name, Notice } from "@weirmq/client/ui/Text";
import { Findings, History } from "@weirmq/client/views/Findings";
import { useState } from "react";
import type { HostMessage } from "../model";
import { useHostMessages } from "./host";

export function ClientPage() {
  const [shown, setShown] = useState<Extract<HostMessage, { type: "client" }>>();
  useHostMessages((message) => {
    if (message.type === "client") setShown(message);
  });
  if (!shown) return null;
  const { broker, id, client, error } = shown;
  return (
    <div className="stack narrow">
      <div className="row">
        <h1>
          <Name>{id}</Name>
        </h1>
        <span className="muted">in {broker}</span>
        {client && (
          <Badge tone={client.connected ? "good" : "plain"}>
            {client.connected ? "Connected" : "Not connected"}
          </Badge>
        )}
      </div>
      {error && <Notice tone="bad">{error}</Notice>}
      {client && (
        <>
          <Findings findings={client.findings} />
          <DefinitionList
            pairs={[
              ["MQTT", client.protocol ?? "unknown"],
              ["Address", client.address ?? "unknown"],
              ["In flight", count(client.in_flight)],
              ["Queued", count(client.queued)],
              ["Queued in its shared groups", count(client.queued_in_groups)],
            ]}
          />
          <h2>History</h2>
          <History history={client.history ?? []} />
        </>
      )}
    </div>
  );
}
