import { Inbox, Pause, Play, Trash2 } from "lucide-react";
import { useState } from "react";
import { clockTime, count } from "../format";
import { MAX_MESSAGES, MAX_TOPICS } from "../inbox";
import type { Action, Message } from "../model";
import { preview, visible } from "../payload";
import type { ConnectionState } from "../store";
import { Choice, IconButton } from "../ui/Fields";
import { VirtualList } from "../ui/VirtualList";
import { Badge, Empty, Name } from "../ui/Text";
import { MessageView } from "./MessageView";
import { TopicTree } from "./TopicTree";

const VIEWS = [
  ["list", "Messages"],
  ["tree", "Topics"],
] as const;

interface Props {
  connection: ConnectionState;
  dispatch: (action: Action) => void;
  onReply: (request: Message) => void;
  /** A topic to start on, in the tree. */
  topic?: string;
}

export function Messages({ connection, dispatch, onReply, topic: firstTopic }: Props) {
  const { status, messages, topics } = connection;
  const [view, setView] = useState<"list" | "tree">(firstTopic === undefined ? "list" : "tree");
  const [search, setSearch] = useState("");
  const [message, setMessage] = useState<Message>();
  const [topic, setTopic] = useState(firstTopic);
  /** A snapshot that is shown while the user has paused the list or scrolled down. */
  const [paused, setPaused] = useState<{ messages: Message[]; received: number; byScrolling: boolean }>();
  const pause = (byScrolling: boolean) =>
    setPaused(paused ?? { messages, received: status.received, byScrolling });
  const listed = (paused?.messages ?? messages).filter((one) => one.topic.includes(search)).reverse();
  const lastOnTopic = topic === undefined ? undefined : topics.get(topic)?.last;
  const opened = view === "list" ? message : lastOnTopic;
  const close = () => (view === "list" ? setMessage(undefined) : setTopic(undefined));
  // A new tree means that the messages were cleared, by the user or for another broker.
  const [shownTree, setShownTree] = useState(topics);
  if (shownTree !== topics) {
    setShownTree(topics);
    setPaused(undefined);
    setMessage(undefined);
    setTopic(undefined);
  }
  return (
    <section className="card flush messages" aria-label="Messages">
      <div className="toolbar">
        <Choice label="View" options={VIEWS} value={view} onChange={setView} />
        {view === "list" ? (
          <>
            <input
              type="search"
              aria-label="Find a topic"
              placeholder="Find a topic"
              value={search}
              onChange={(event) => setSearch(event.target.value)}
            />
            <button
              type="button"
              className="quiet"
              onClick={() => (paused ? setPaused(undefined) : pause(false))}
            >
              {paused ? <Play /> : <Pause />}{" "}
              {paused ? `Resume (${count(status.received - paused.received)} new)` : "Pause"}
            </button>
          </>
        ) : (
          <small className="grow">
            {status.hasMoreTopics && `Only the first ${count(MAX_TOPICS)} topics are kept.`}
          </small>
        )}
        <IconButton label="Clear messages" onClick={() => dispatch({ type: "clear" })}>
          <Trash2 />
        </IconButton>
      </div>
      {messages.length === 0 ? (
        <Empty icon={<Inbox />} title="No messages yet">
          {status.subscriptions.length > 0
            ? "They appear here as they arrive."
            : "Subscribe to a filter, such as #."}
        </Empty>
      ) : view === "tree" ? (
        <TopicTree tree={topics} selected={topic} onSelect={setTopic}>
          {({ last, count: total }) => (
            <>
              <span className="preview">{visible(preview(last.payload))}</span>
              <small>{count(total)}</small>
            </>
          )}
        </TopicTree>
      ) : listed.length === 0 ? (
        <Empty title="Nothing matches">
          None of the last {count(MAX_MESSAGES)} messages has that in its topic.
        </Empty>
      ) : (
        <VirtualList
          label="Messages, newest first"
          role="listbox"
          items={listed}
          selected={message ? listed.indexOf(message) : -1}
          onSelect={setMessage}
          onScroll={(isAtTop) => {
            if (!isAtTop) pause(true);
            else if (paused?.byScrolling) setPaused(undefined);
          }}
        >
          {(one) => (
            <>
              <small className="time">{clockTime(one.time)}</small>
              <span className="topic">
                <Name>{one.topic.slice(0, 300)}</Name>
              </span>
              <span className="preview">{visible(preview(one.payload))}</span>
              {one.retain && <Badge>retained</Badge>}
              <small>QoS {one.qos}</small>
            </>
          )}
        </VirtualList>
      )}
      {opened && <MessageView message={opened} connection={connection} onClose={close} onReply={onReply} />}
    </section>
  );
}
