import type { Schema } from "@weirmq/client/api";
import { bytes, count } from "@weirmq/client/format";
import { Badge, Empty, Name, Notice } from "@weirmq/client/ui/Text";
import { Server } from "lucide-react";
import { Figure } from "../common/Chart";
import { Card, Loaded, PageHead } from "../common/Page";
import { Table } from "../common/Table";
import { api, useApiQuery } from "../queries";

const STATES: Record<string, ["good" | "warn" | "bad", string] | undefined> = {
  up: ["good", "Up"],
  leaving: ["warn", "Leaving"],
  standby: ["warn", "Standby"],
  silent: ["bad", "Silent"],
  serving: ["good", "Serving"],
  moving: ["warn", "Moving"],
  failing: ["bad", "Failing"],
  unknown: ["warn", "Unknown"],
};

export function Cluster() {
  const read = useApiQuery(["cluster"], () => api.GET("/api/v1/cluster"), 1000);
  const single = (
    <Empty icon={<Server />} title="This is a single server">
      <p>
        Servers that are started with the same <code>--cluster</code> address form a cluster.
      </p>
    </Empty>
  );
  return (
    <>
      <PageHead title="Cluster" about={read.data && `Seen from the node ${read.data.node}`} />
      <Loaded read={read} missing={single}>
        {(cluster) => (
          <>
            {cluster.sync_fault && <Notice tone="bad">{cluster.sync_fault}</Notice>}
            {cluster.storage?.fault && <Notice tone="bad">Warning: {cluster.storage.fault}.</Notice>}
            {cluster.lease_fault && (
              <Notice tone="bad">
                Out of touch: {cluster.lease_fault}. It refuses clients, and what follows is its last known
                state.
              </Notice>
            )}
            <Nodes cluster={cluster} />
            <Partitions partitions={cluster.partitions} />
          </>
        )}
      </Loaded>
    </>
  );
}

function State({ state }: { state: string }) {
  const [tone, label] = STATES[state] ?? ["warn", state];
  return <Badge tone={tone}>{label}</Badge>;
}

function Nodes({ cluster: { nodes, partitions, storage } }: { cluster: Schema["Cluster"] }) {
  const serving = partitions.filter(({ state }) => state === "serving").length;
  const sum = (figure: (node: Schema["Node"]) => number) =>
    nodes.reduce((all, node) => all + figure(node), 0);
  return (
    <Card
      title="Nodes"
      about="A client may connect to any of them. One that stays silent for 9 s loses its partitions."
    >
      <div className="figures">
        <Figure label="Nodes up">{`${nodes.filter(({ state }) => state === "up").length} of ${nodes.length}`}</Figure>
        <Figure label="Partitions serving">{`${serving} of ${partitions.length}`}</Figure>
        <Figure label="Connections">{count(sum((node) => node.connections))}</Figure>
        <Figure label="Waiting to be replicated">{bytes(sum((node) => node.lag_bytes))}</Figure>
        {storage && (
          <Figure label="Stored in NATS">{`${bytes(storage.used_bytes)} of ${bytes(storage.limit_bytes)}`}</Figure>
        )}
      </div>
      <Table
        label="Nodes"
        items={nodes}
        id={(node) => node.name + node.address}
        columns={[
          {
            name: "Node",
            cell: (node) => (
              <>
                <Name>{node.name}</Name> {node.coordinator && <Badge>Coordinator</Badge>}
              </>
            ),
          },
          { name: "State", cell: (node) => <State state={node.state} /> },
          { name: "Address", cell: (node) => node.address },
          { name: "Version", cell: (node) => node.version },
          { name: "Partitions", kind: "number", cell: (node) => count(node.partitions) },
          nodes.some((node) => node.failed_partitions) && {
            name: "Could not run",
            kind: "number",
            cell: (node) => count(node.failed_partitions),
          },
          { name: "Connections", kind: "number", cell: (node) => count(node.connections) },
          { name: "Lag", kind: "number", cell: (node) => bytes(node.lag_bytes) },
        ]}
      />
    </Card>
  );
}

function Partitions({ partitions }: { partitions: Schema["Partition"][] }) {
  return (
    <Card
      title="Partitions"
      about="Each partition holds some of the brokers, and runs on one node. Lag is data that is not yet replicated or acknowledged."
    >
      <Table
        label="Partitions"
        items={partitions}
        id={(one) => String(one.partition)}
        columns={[
          { name: "Partition", cell: (one) => one.partition },
          { name: "Node", cell: (one) => (one.node ? <Name>{one.node}</Name> : "None") },
          { name: "State", cell: (one) => <State state={one.state} /> },
          partitions.some((one) => one.fault) && { name: "Fault", kind: "long", cell: (one) => one.fault },
          { name: "Brokers", kind: "number", cell: (one) => count(one.brokers) },
          { name: "Connections", kind: "number", cell: (one) => count(one.connections) },
          { name: "Log", kind: "number", cell: (one) => bytes(one.log_bytes) },
          { name: "Lag", kind: "number", cell: (one) => bytes(one.lag_bytes) },
        ]}
      />
    </Card>
  );
}
