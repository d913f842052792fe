import type { Schema } from "@weirmq/client/api";
import { count, humanize } from "@weirmq/client/format";
import { Choice } from "@weirmq/client/ui/Fields";
import { Badge, Empty, Name } from "@weirmq/client/ui/Text";
import { Cpu } from "lucide-react";
import { Link } from "wouter";
import { Loaded } from "../common/Page";
import { Search, Table } from "../common/Table";
import { api, usePagedQuery } from "../queries";
import { useUrlChoice, useUrlText } from "../urlState";

const SORTS = [
  ["trouble", "Findings first"],
  ["queued", "Longest queue"],
  ["name", "Name"],
] as const;

/** The id is in the query, because a URL path cannot hold every client id. */
export function ClientLink({ id }: { id: string }) {
  return (
    <Link href={`/clients/one?${new URLSearchParams({ id })}`}>
      <Name>{id || "(no client id)"}</Name>
    </Link>
  );
}

export function Presence({ client }: { client: Pick<Schema["Client"], "connected" | "has_session"> }) {
  return client.connected ? (
    <Badge tone="good">Connected</Badge>
  ) : (
    <Badge>{client.has_session ? "Offline" : "No session"}</Badge>
  );
}

export function Clients({ broker: { name: broker, connections, sessions } }: { broker: Schema["Broker"] }) {
  const [search, setSearch] = useUrlText("search");
  const [sort, setSort] = useUrlChoice<(typeof SORTS)[number][0]>("sort", SORTS);
  const { read, paging } = usePagedQuery(
    ["clients", broker, search, sort],
    (page) =>
      api.GET("/api/v1/brokers/{broker}/clients", {
        params: { path: { broker }, query: { search, sort, all: true, ...page } },
      }),
    // Ranking looks at every client, so a large broker is polled less often.
    2000 + sessions / 10,
  );
  const none = (
    <Empty icon={<Cpu />} title={search ? "No client id has that in it" : "No clients yet"}>
      <p>
        {search
          ? "The search is case-sensitive."
          : "Every client that connects is listed here, and so is every one that is refused."}
      </p>
      {!search && (
        <Link href="/connect" className="button">
          Connect a device
        </Link>
      )}
    </Empty>
  );
  return (
    <div className="card flush">
      <div className="toolbar">
        <Search label="Find a client id" value={search} onSearch={setSearch} />
        <small>
          {count(connections)} connected, {count(Math.max(0, sessions - connections))} offline
        </small>
        <Choice label="Order" options={SORTS} value={sort} onChange={setSort} />
      </div>
      <Loaded read={read}>
        {({ items }) => (
          <Table
            label="Clients"
            items={items}
            id={(client) => client.client_id}
            paging={paging}
            empty={none}
            columns={[
              { name: "Client id", cell: (client) => <ClientLink id={client.client_id} /> },
              { name: "State", cell: (client) => <Presence client={client} /> },
              {
                name: "Findings",
                kind: "long",
                cell: ({ findings }) =>
                  [...new Set(findings.map(({ code }) => code))].map((code) => (
                    <Badge key={code} tone="warn">
                      {humanize(code)}
                    </Badge>
                  )),
              },
              { name: "MQTT", cell: (client) => client.protocol },
              { name: "In flight", kind: "number", cell: (client) => count(client.in_flight) },
              {
                name: "Queued",
                kind: "number",
                cell: ({ queued, queued_in_groups: shared }) =>
                  count(queued) + (shared ? ` (+${count(shared)} shared)` : ""),
              },
            ]}
          />
        )}
      </Loaded>
    </div>
  );
}
