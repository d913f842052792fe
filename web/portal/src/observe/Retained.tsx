import { keepPreviousData, useQuery } from "@tanstack/react-query";
import { type Schema, responseBody } from "@weirmq/client/api";
import { count, plural, duration } from "@weirmq/client/format";
import { preview, visible } from "@weirmq/client/payload";
import { Tree } from "@weirmq/client/tree";
import { IconButton } from "@weirmq/client/ui/Fields";
import { Empty, DefinitionList, Name } from "@weirmq/client/ui/Text";
import { PayloadView } from "@weirmq/client/views/PayloadView";
import { TopicTree } from "@weirmq/client/views/TopicTree";
import { Pin, RefreshCw } from "lucide-react";
import { useMemo, useState } from "react";
import { Confirm } from "../common/Forms";
import { Loaded } from "../common/Page";
import { Search } from "../common/Table";
import { api, useApiQuery } from "../queries";
import { ClientLink } from "./Clients";

type Retained = Schema["Retained"];

const MAX_TOPICS = 10_000;
const PREVIEW_BYTES = 100;
const SHOWN_BYTES = 1 << 20;

export function Retained({ broker: { name: broker, retained_messages } }: { broker: Schema["Broker"] }) {
  const [filter, setFilter] = useState("");
  const [topic, setTopic] = useState<string>();
  const read = useQuery({
    queryKey: ["retained", broker, filter],
    queryFn: () => readTree(broker, filter || "#"),
    placeholderData: keepPreviousData,
  });
  const isTopic = topic !== undefined && read.data?.tree.get(topic) !== undefined;
  return (
    <div className="halves">
      <div className="card flush browser">
        <div className="toolbar">
          <Search label="A filter, such as home/+/state" onSearch={setFilter} />
          <small>{plural(retained_messages, "message")}</small>
          <IconButton label="Refresh" onClick={() => void read.refetch()}>
            <RefreshCw />
          </IconButton>
        </div>
        <Loaded read={read}>
          {({ tree, hasMore }) =>
            tree.root.size === 0 ? (
              <Empty icon={<Pin />} title={filter ? "Nothing matches" : "No retained messages"}>
                <p>
                  {filter
                    ? "End the filter with /# to see all that is below it."
                    : "The last message that is published with Retain stays on its topic, for new subscribers."}
                </p>
              </Empty>
            ) : (
              <>
                <TopicTree tree={tree} selected={topic} onSelect={setTopic}>
                  {(one) => <span className="preview">{visible(one.payload ?? preview(decode(one)))}</span>}
                </TopicTree>
                {hasMore && (
                  <small className="toolbar">
                    These are the first {count(MAX_TOPICS)}. Give a filter to see others.
                  </small>
                )}
              </>
            )
          }
        </Loaded>
      </div>
      <div className="card stack">
        {isTopic ? (
          <RetainedMessage key={topic} broker={broker} topic={topic} />
        ) : (
          <Empty title="Choose a topic">Its message is shown here.</Empty>
        )}
      </div>
    </div>
  );
}

async function readTree(broker: string, filter: string) {
  const tree = new Tree<Retained>();
  let cursor: string | undefined;
  do {
    const query = { filter, cursor, limit: 1000, payload_bytes: PREVIEW_BYTES };
    const page = await responseBody(
      api.GET("/api/v1/brokers/{broker}/retained", { params: { path: { broker }, query } }),
    );
    page.items.forEach((one) => tree.set(one.topic, one));
    cursor = page.next ?? undefined;
  } while (cursor && tree.root.size < MAX_TOPICS);
  return { tree, hasMore: cursor !== undefined };
}

function decode({ payload_base64 }: Retained): Uint8Array {
  return Uint8Array.from(atob(payload_base64), (byte) => byte.charCodeAt(0));
}

function RetainedMessage({ broker, topic }: { broker: string; topic: string }) {
  const params = { path: { broker }, query: { filter: topic, payload_bytes: SHOWN_BYTES } };
  const read = useApiQuery(
    ["retained message", broker, topic],
    () => api.GET("/api/v1/brokers/{broker}/retained", { params }),
    5000,
  );
  const found = read.data?.items[0];
  const payload = useMemo(() => found && decode(found), [found]);
  return (
    <Loaded read={read}>
      {() =>
        !found || !payload ? (
          <Empty title="This message is gone" />
        ) : (
          <>
            <div className="row spread nowrap">
              <h2>
                <Name>{topic}</Name>
              </h2>
              <Confirm
                verb="Delete"
                title="Delete this retained message?"
                call={() => api.DELETE("/api/v1/brokers/{broker}/retained", { params })}
              >
                New subscribers will get nothing on <Name>{topic}</Name>. Existing subscribers are not
                notified.
              </Confirm>
            </div>
            <DefinitionList
              pairs={[
                ["Set by", found.publisher ? <ClientLink id={found.publisher} /> : "the HTTP API"],
                ["Age", duration(found.age)],
                ["QoS", String(found.qos)],
                ["Expires", found.expires_in == null ? "never" : `in ${duration(found.expires_in)}`],
              ]}
            />
            <PayloadView payload={payload} size={found.size} />
          </>
        )
      }
    </Loaded>
  );
}
