import { keepPreviousData, useQuery } from "@tanstack/react-query";
import { type Schema, ifMatch, responseBody } from "@weirmq/client/api";
import { count, plural, duration } from "@weirmq/client/format";
import { preview, visible } from "@weirmq/client/payload";
import { Tree } from "@weirmq/client/tree";
import { Empty, DefinitionList, Name } from "@weirmq/client/ui/Text";
import { PayloadView } from "@weirmq/client/views/PayloadView";
import { TopicTree } from "@weirmq/client/views/TopicTree";
import { Pin } from "lucide-react";
import { useMemo } from "react";
import { Confirm } from "../common/Forms";
import { Loaded } from "../common/Page";
import { Search } from "../common/Table";
import { api, useApiQuery } from "../queries";
import { useUrlText } from "../urlState";
import { ClientLink } from "./Clients";

type Retained = Schema["Retained"];

const MAX_TOPICS = 10_000;
const PREVIEW_BYTES = 100;
const SHOWN_BYTES = 1 << 20;

/** A large tree takes several requests, so it is read less often. */
const refetchMs = (topics = 0) => 2000 + topics / 2;

export function Retained({ broker: { name: broker, retained_messages } }: { broker: Schema["Broker"] }) {
  const [filter, setFilter] = useUrlText("filter");
  // A prefix keeps the branch with an empty name apart from no selection.
  const [selection, setSelection] = useUrlText("at");
  const topic = selection.slice(1);
  const read = useQuery({
    queryKey: ["retained", broker, filter],
    queryFn: () => readTree(broker, filter || "#"),
    placeholderData: keepPreviousData,
    refetchInterval: ({ state }) => refetchMs(state.data?.tree.root.size),
  });
  const current = read.isPlaceholderData || read.error?.status === 400 ? undefined : read.data;
  const selected = selection ? read.data?.tree.find(topic) : undefined;
  return (
    <div className="halves">
      <div className="card flush browser">
        <div className="toolbar">
          <Search label="A filter, such as home/+/state" value={filter} onSearch={setFilter} />
          {current && <small>{describeCount(current.matches.count, retained_messages, filter)}</small>}
          {current && current.matches.count > 0 && (
            <DeleteMatches
              verb={filter ? "Delete matches" : "Delete all"}
              broker={broker}
              filter={filter || "#"}
              matches={current.matches}
            />
          )}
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
                <TopicTree
                  tree={tree}
                  selected={selected?.path}
                  onSelect={(path) => setSelection(`/${path}`)}
                >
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
        {selected?.hasChildren && <RetainedBranch key={`branch ${topic}`} broker={broker} branch={topic} />}
        {selected?.value && <RetainedMessage key={topic} broker={broker} topic={topic} />}
        {!selected && <Empty title="Choose a topic or a branch">Its message is shown here.</Empty>}
      </div>
    </div>
  );
}

/** Without a filter the two differ by the topics that begin with $, which # does not match. */
function describeCount(matching: number, all: number, filter: string): string {
  return filter || matching < all
    ? `${count(matching)} of ${plural(Math.max(all, matching), "message")}`
    : plural(matching, "message");
}

function countMatches(broker: string, filter: string) {
  return api.GET("/api/v1/brokers/{broker}/retained/count", {
    params: { path: { broker }, query: { filter } },
  });
}

/** The server refuses it if the matching topics are no longer those that were counted. */
function DeleteMatches(props: {
  verb: string;
  broker: string;
  filter: string;
  matches: Schema["RetainedCount"];
}) {
  const { verb, broker, filter, matches } = props;
  const params = { path: { broker }, query: { filter } };
  return (
    <Confirm
      verb={verb}
      title={`Delete ${plural(matches.count, "retained message")}?`}
      call={() =>
        api.DELETE("/api/v1/brokers/{broker}/retained", { params: { ...params, ...ifMatch(matches) } })
      }
      regardless={{
        verb: "Delete whatever matches now",
        call: () => api.DELETE("/api/v1/brokers/{broker}/retained", { params }),
      }}
    >
      That is every one that matches <Name>{filter}</Name>. Of the subscribers, only connectors are notified.
      It cannot be undone.
    </Confirm>
  );
}

function RetainedBranch({ broker, branch }: { broker: string; branch: string }) {
  const filter = `${branch}/#`;
  const read = useApiQuery(
    ["retained count", broker, filter],
    () => countMatches(broker, filter),
    refetchMs(),
  );
  return (
    <Loaded read={read}>
      {(matches) => (
        <div className="row spread nowrap" role="group" aria-label="Branch">
          <div>
            <h2>
              <Name>{filter}</Name>
            </h2>
            <small>{plural(matches.count, "message")}</small>
          </div>
          {matches.count > 0 && (
            <DeleteMatches verb="Delete branch" broker={broker} filter={filter} matches={matches} />
          )}
        </div>
      )}
    </Loaded>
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
  return { tree, hasMore: cursor !== undefined, matches: await responseBody(countMatches(broker, filter)) };
}

function decode({ payload_base64 }: Retained): Uint8Array {
  return Uint8Array.from(atob(payload_base64), (byte) => byte.charCodeAt(0));
}

function RetainedMessage({ broker, topic }: { broker: string; topic: string }) {
  const params = { path: { broker }, query: { filter: topic, payload_bytes: SHOWN_BYTES } };
  const read = useQuery({
    queryKey: ["retained message", broker, topic],
    // The tag is read first, so that it is never newer than the message that is shown.
    queryFn: async () => ({
      tag: await responseBody(countMatches(broker, topic)),
      page: await responseBody(api.GET("/api/v1/brokers/{broker}/retained", { params })),
    }),
    refetchInterval: refetchMs(),
  });
  const found = read.data?.page.items[0];
  const payload = useMemo(() => found && decode(found), [found]);
  return (
    <Loaded read={read}>
      {({ tag }) =>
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
                call={() =>
                  api.DELETE("/api/v1/brokers/{broker}/retained", { params: { ...params, ...ifMatch(tag) } })
                }
                regardless={{
                  verb: "Delete whatever is there now",
                  call: () => api.DELETE("/api/v1/brokers/{broker}/retained", { params }),
                }}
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
