import { count } from "@weirmq/client/format";
import { Badge, Facts, Name, Notice } from "@weirmq/client/ui/Text";
import { Findings, History } from "@weirmq/client/views/Findings";
import { useState } from "react";
import type { ToPage } from "../model";
import { useLetters } from "./host";

export function ClientPage() {
  const [shown, setShown] = useState<Extract<ToPage, { is: "client" }>>();
  useLetters((letter) => letter.is === "client" && setShown(letter));
  if (!shown) return null;
  const { broker, id, client, trouble } = shown;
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
      {trouble && <Notice tone="bad">{trouble}</Notice>}
      {client && (
        <>
          <Findings findings={client.findings} />
          <Facts
            pairs={[
              ["MQTT", client.protocol ?? "unknown"],
              ["Address", client.address ?? "unknown"],
              ["In flight", count(client.in_flight)],
              ["Queued", count(client.queued)],
            ]}
          />
          <h2>History</h2>
          <History history={client.history ?? []} />
        </>
      )}
    </div>
  );
}
