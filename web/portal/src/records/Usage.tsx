import { bytes, count } from "@weirmq/client/format";
import { Select } from "@weirmq/client/ui/Fields";
import { Badge, Empty } from "@weirmq/client/ui/Text";
import { Download } from "lucide-react";
import { useState } from "react";
import { Loaded, PageHead } from "../common/Page";
import { Table } from "../common/Table";
import { api, usePagedQuery } from "../queries";
import { useUrlText } from "../urlState";

const MONTHS_OFFERED = 36;

/** Newest first, written like 2026-12. */
function recentMonths(): string[] {
  const now = new Date();
  return Array.from({ length: MONTHS_OFFERED }, (_, back) =>
    new Date(Date.UTC(now.getUTCFullYear(), now.getUTCMonth() - back)).toISOString().slice(0, 7),
  );
}

export function Usage() {
  const [months] = useState(recentMonths);
  const [chosen, setMonth] = useUrlText("month");
  const month = chosen || (months[0] ?? "");
  const { read, paging } = usePagedQuery(["usage", month], (page) =>
    api.GET("/api/v1/usage", { params: { query: { month, ...page } } }).then((answer) => ({
      ...answer,
      // Only a request for CSV is answered with text.
      data: typeof answer.data === "string" ? undefined : answer.data,
    })),
  );
  return (
    <>
      <PageHead
        title="Usage"
        about="By month in UTC. A broker has a row for each plan and owner that it had."
      >
        <a
          className="button"
          download
          href={`/api/v1/usage?${new URLSearchParams({ month, format: "csv" })}`}
        >
          <Download /> Download CSV
        </a>
      </PageHead>
      <div className="card flush">
        <div className="toolbar">
          <Select label="Month" options={months.map((one) => [one, one])} value={month} onChange={setMonth} />
        </div>
        <Loaded read={read}>
          {({ items }) => (
            <Table
              label="Usage"
              items={items}
              id={({ broker_id, since }) => `${broker_id} ${since}`}
              paging={paging}
              empty={<Empty title="Nothing was used in this month" />}
              columns={[
                {
                  name: "Broker",
                  cell: ({ broker, deleted_at }) => (
                    <span className="row">
                      <strong>{broker}</strong> {deleted_at && <Badge>Deleted</Badge>}
                    </span>
                  ),
                },
                { name: "Owner", cell: ({ owner }) => owner ?? "operator" },
                { name: "Plan", cell: ({ plan }) => plan },
                { name: "Peak connections", kind: "number", cell: (one) => count(one.peak_connections) },
                { name: "Published", kind: "number", cell: (one) => count(one.messages_published) },
                { name: "Traffic", kind: "number", cell: (one) => bytes(one.bytes_in + one.bytes_out) },
                { name: "Peak storage", kind: "number", cell: (one) => bytes(one.peak_storage) },
              ]}
            />
          )}
        </Loaded>
      </div>
    </>
  );
}
