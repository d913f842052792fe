import type { Schema } from "@weirmq/client/api";
import { bytes, count, plural, duration } from "@weirmq/client/format";
import { Badge, Empty, Name } from "@weirmq/client/ui/Text";
import { Findings } from "@weirmq/client/views/Findings";
import { Split } from "lucide-react";
import { Drops } from "../broker/Ledger";
import { Bar, Figure } from "../common/Chart";
import { Confirm } from "../common/Forms";
import { Loaded } from "../common/Page";
import { Pages } from "../common/Table";
import { api, usePagedQuery } from "../queries";
import { ClientLink } from "./Clients";

const MAX_MEMBERS = 100;

export function Groups({ broker }: { broker: string }) {
  const { read, paging } = usePagedQuery(
    ["groups", broker],
    (query) => api.GET("/api/v1/brokers/{broker}/groups", { params: { path: { broker }, query } }),
    2000,
  );
  return (
    <Loaded read={read}>
      {({ items }) => (
        <>
          {items.map((group) => (
            <Group key={group.group} broker={broker} group={group} />
          ))}
          {items.length === 0 && (
            <div className="card">
              <Empty icon={<Split />} title="No shared groups">
                <p>
                  Clients that subscribe to a filter such as <code>$share/workers/jobs/#</code> take turns at
                  its messages.
                </p>
              </Empty>
            </div>
          )}
          <Pages paging={paging} />
        </>
      )}
    </Loaded>
  );
}

function Group({ broker, group }: { broker: string; group: Schema["Group"] }) {
  const params = { path: { broker, group: group.group } };
  const members = group.shares.toSorted((a, b) => b.jobs - a.jobs).slice(0, MAX_MEMBERS);
  const unlisted = group.members - members.filter(({ subscribed }) => subscribed).length;
  return (
    <section className="card stack" aria-label={group.group}>
      <div className="row spread">
        <h2>
          <Name>{group.group}</Name>
        </h2>
        <div className="row">
          <Confirm
            verb="Purge"
            title="Drop this group's backlog?"
            call={() => api.POST("/api/v1/brokers/{broker}/groups/{group}/purge", { params })}
          >
            Its queued messages are dropped, and counted as purged.
          </Confirm>
          <Confirm
            verb="Delete"
            title="Delete this group?"
            call={() => api.DELETE("/api/v1/brokers/{broker}/groups/{group}", { params })}
          >
            Its messages are dropped, and its members are unsubscribed and disconnected.
          </Confirm>
        </div>
      </div>
      {group.findings.length > 0 && <Findings findings={group.findings} />}
      <div className="figures">
        <Figure label="Backlog">{count(group.queued)}</Figure>
        <Figure label="Oldest has waited">{duration(group.oldest_queued ?? 0)}</Figure>
        <Figure label="Members connected">{`${count(group.connected_members)} of ${count(group.members)}`}</Figure>
        <Figure label="Storage">{bytes(group.storage)}</Figure>
      </div>
      <ul className="entries shares" aria-label="Members">
        {members.map(({ client_id, connected, subscribed, jobs, share }) => (
          <li key={client_id}>
            <span>
              <ClientLink id={client_id} />{" "}
              {!connected && <Badge>{subscribed ? "Offline" : "No longer a member"}</Badge>}
            </span>
            <Bar share={share} />
            <small>
              {Math.round(share * 100)}%, {plural(jobs, "message")}
            </small>
          </li>
        ))}
      </ul>
      {unlisted > 0 && <small>{plural(unlisted, "more member")} not listed.</small>}
      {Object.keys(group.dropped).length > 0 && <Drops dropped={group.dropped} />}
    </section>
  );
}
