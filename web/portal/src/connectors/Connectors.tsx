import type { Schema } from "@weirmq/client/api";
import { count } from "@weirmq/client/format";
import { Badge, Empty, Name, Sentence } from "@weirmq/client/ui/Text";
import { Cable, Plus } from "lucide-react";
import { useState } from "react";
import { Link, useLocation } from "wouter";
import { Card, Loaded } from "../common/Page";
import { ChangeButton } from "../common/permission";
import { Table } from "../common/Table";
import { api, usePagedQuery } from "../queries";
import { ConnectorDialog, TYPE_NAMES } from "./ConnectorDialog";

export const REFRESH_MS = 2000;

export function StateBadge({ connector: { state, findings } }: { connector: Schema["Connector"] }) {
  if (state === "connected") return <Badge tone="good">Connected</Badge>;
  if (state === "paused") return <Badge tone="warn">Paused</Badge>;
  const isFailing = findings.some(({ code }) => code === "connector_failing");
  return isFailing ? <Badge tone="bad">Retrying</Badge> : <Badge>Connecting</Badge>;
}

export function Connectors({ broker }: { broker: string }) {
  const [, navigate] = useLocation();
  const [isCreating, setCreating] = useState(false);
  const { read, paging } = usePagedQuery(
    ["connectors", broker],
    (query) => api.GET("/api/v1/brokers/{broker}/connectors", { params: { path: { broker }, query } }),
    REFRESH_MS,
  );
  const button = (
    <ChangeButton onClick={() => setCreating(true)}>
      <Plus /> New connector
    </ChangeButton>
  );
  return (
    <Card
      title="Connectors"
      about="They take messages to PostgreSQL, a web service or another broker, and keep them for as long as that is down."
      actions={button}
    >
      <Loaded read={read}>
        {({ items }) => (
          <Table
            label="Connectors"
            items={items}
            id={({ name }) => name}
            paging={paging}
            empty={<Empty icon={<Cable />} title="No connectors yet" />}
            columns={[
              {
                name: "Name",
                cell: ({ name }) => (
                  <Link href={`/connectors/${name}`}>
                    <Name>{name}</Name>
                  </Link>
                ),
              },
              { name: "Type", cell: ({ type }) => TYPE_NAMES[type] },
              { name: "State", cell: (one) => <StateBadge connector={one} /> },
              { name: "Backlog", kind: "number", cell: ({ queued }) => count(queued) },
              { name: "Delivered", kind: "number", cell: ({ delivered }) => count(delivered) },
              {
                name: "Finding",
                kind: "long",
                cell: ({ findings }) => (
                  <span>
                    <Sentence>{findings[0]?.message ?? "None"}</Sentence>
                  </span>
                ),
              },
            ]}
          />
        )}
      </Loaded>
      {isCreating && (
        <ConnectorDialog
          broker={broker}
          onSaved={({ name }) => navigate(`/connectors/${name}`)}
          onClose={() => setCreating(false)}
        />
      )}
    </Card>
  );
}
