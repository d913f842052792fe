import { count, humanize } from "@weirmq/client/format";
import { Figure } from "../common/Chart";
import { Card, Loaded } from "../common/Page";
import { api, useApiQuery } from "../queries";

const REASONS: Record<string, string> = {
  offline: "QoS 0, for a client that was offline",
  slow_consumer: "QoS 0, for a client that was not reading",
  expired: "Waited past its message expiry",
  queue_full: "The oldest in a queue that was at its limit",
  session_ended: "Still waiting when its session ended",
  too_large: "Over the client's Maximum Packet Size",
  not_authorized: "On a topic that the subscriber's rules deny",
  refused: "The subscriber answered with an error code",
  no_local: "The subscriber's own, with No Local",
  purged: "Dropped on request",
};

export function Ledger({ broker }: { broker: string }) {
  const read = useApiQuery(
    ["ledger", broker],
    () => api.GET("/api/v1/brokers/{broker}/ledger", { params: { path: { broker } } }),
    2000,
  );
  return (
    <Card title="Ledger" about="What has become of each copy of a message since the server started.">
      <Loaded read={read}>
        {({ routed, delivered, pending, dropped }) => {
          const droppedTotal = Object.values(dropped).reduce((sum, one) => sum + one, 0);
          return (
            <>
              <div className="figures">
                <Figure label="Routed">{count(routed)}</Figure>
                <Figure label="Delivered">{count(delivered)}</Figure>
                <Figure label="Pending">{count(pending)}</Figure>
                <Figure label="Dropped">{count(droppedTotal)}</Figure>
              </div>
              <div className="bar split" aria-hidden>
                {Object.entries({ good: delivered, warn: pending, bad: droppedTotal }).map(
                  ([tone, part]) =>
                    part > 0 && <div key={tone} className={tone} style={{ flexGrow: part }} />,
                )}
              </div>
              {droppedTotal > 0 ? (
                <Drops dropped={dropped} />
              ) : (
                <p className="muted">Nothing has been dropped.</p>
              )}
            </>
          );
        }}
      </Loaded>
    </Card>
  );
}

export function Drops({ dropped }: { dropped: Record<string, number> }) {
  const some = Object.entries(dropped).filter(([, total]) => total > 0);
  return (
    <ul className="entries" aria-label="Dropped">
      {some
        .toSorted((a, b) => b[1] - a[1])
        .map(([reason, total]) => (
          <li key={reason}>
            <div className="grow">
              <p>{humanize(reason)}</p>
              <small>{REASONS[reason]}</small>
            </div>
            <strong className="whole">{count(total)} dropped</strong>
          </li>
        ))}
    </ul>
  );
}
