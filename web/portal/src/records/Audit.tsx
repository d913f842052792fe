import type { Schema } from "@weirmq/client/api";
import { date } from "@weirmq/client/format";
import { Empty, Name } from "@weirmq/client/ui/Text";
import { ScrollText } from "lucide-react";
import { Loaded, PageHead } from "../common/Page";
import { Table } from "../common/Table";
import { type Call, api, usePagedQuery } from "../queries";

type Entry = Schema["AuditEntry"];

export function Audit({ account }: { account: Schema["Account"] }) {
  const about = account.operator
    ? "Every change on this server, and every sign-in."
    : "What you have done, and what has been changed in your brokers.";
  return (
    <>
      <PageHead title="Audit log" about={about} />
      <Entries call={(query) => api.GET("/api/v1/audit", { params: { query } })} />
    </>
  );
}

export function BrokerAudit({ broker }: { broker: string }) {
  return (
    <Entries
      broker={broker}
      call={(query) => api.GET("/api/v1/brokers/{broker}/audit", { params: { path: { broker }, query } })}
    />
  );
}

function Entries(props: {
  broker?: string;
  call: (query: { cursor?: string; limit: number }) => Call<{ items: Entry[]; next?: string | null }>;
}) {
  const { read, paging } = usePagedQuery(["audit", props.broker], props.call);
  return (
    <div className="card flush">
      <Loaded read={read}>
        {({ items }) => (
          <Table
            label="Audit log"
            items={items}
            id={({ id }) => id}
            paging={paging}
            empty={<Empty icon={<ScrollText />} title="Nothing has been changed" />}
            columns={[
              { name: "When", cell: ({ time }) => date(time) },
              { name: "Who", cell: (entry) => <Author entry={entry} /> },
              { name: "From", cell: ({ address }) => address },
              { name: "What", kind: "long", cell: ({ action }) => action },
            ]}
          />
        )}
      </Loaded>
    </div>
  );
}

function Author({ entry: { account, token } }: { entry: Entry }) {
  return (
    <div>
      <Name>{account}</Name>
      {token && (
        <div>
          <small>
            by the token <Name>{token}</Name>
          </small>
        </div>
      )}
    </div>
  );
}
