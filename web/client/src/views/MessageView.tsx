import { Reply, X } from "lucide-react";
import { useState } from "react";
import { clockTime } from "../format";
import type { Message } from "../model";
import type { ConnectionState } from "../store";
import { Choice, IconButton } from "../ui/Fields";
import { DefinitionList, Name } from "../ui/Text";
import { PayloadDiff } from "./PayloadDiff";
import { PayloadView } from "./PayloadView";
import { Plot } from "./Plot";

const VIEWS = [
  ["details", "Details"],
  ["changes", "Last change"],
  ["plot", "Plot"],
] as const;

interface Props {
  message: Message;
  connection: ConnectionState;
  onClose: () => void;
  onReply: (request: Message) => void;
}

/** One message, or the live history of its topic. */
export function MessageView({ message, connection, onClose, onReply }: Props) {
  const [view, setView] = useState<(typeof VIEWS)[number][0]>("details");
  const [hasPlotted, setHasPlotted] = useState(false);
  if (view === "plot" && !hasPlotted) setHasPlotted(true);
  const history = topicHistory(connection, message.topic);
  const [previous, last] = [history.at(-2), history.at(-1)];
  return (
    <div className="detail stack" role="group" aria-label="Message">
      <div className="row">
        <h3 className="grow">
          <Name>{message.topic}</Name>
        </h3>
        <Choice label="Show" options={VIEWS} value={view} onChange={setView} />
        {message.responseTopic && (
          <button type="button" onClick={() => onReply(message)}>
            <Reply /> Reply
          </button>
        )}
        <IconButton label="Close the message" onClick={onClose}>
          <X />
        </IconButton>
      </div>
      {view === "details" && (
        <Details message={history.find(({ number }) => number === message.number) ?? message} />
      )}
      {/* It stays behind the other views, as it keeps values that the list of messages has dropped. */}
      {hasPlotted && (
        <div hidden={view !== "plot"}>
          <Plot key={message.topic} messages={history} />
        </div>
      )}
      {view === "changes" &&
        (previous && last ? (
          <PayloadDiff previous={previous} last={last} />
        ) : (
          <p className="muted">This needs a second message on the topic.</p>
        ))}
    </div>
  );
}

/** Oldest first. The list has whole payloads, and the tree has the last two of a topic that has left the list. */
function topicHistory({ messages, topics }: ConnectionState, topic: string): Message[] {
  const listed = messages.filter((one) => one.topic === topic);
  const { previous, last } = topics.get(topic) ?? {};
  const firstListed = listed[0]?.number ?? Infinity;
  const older = [previous, last]
    .filter((one) => one !== undefined)
    .filter(({ number }) => number < firstListed);
  return [...older, ...listed];
}

function Details({ message }: { message: Message }) {
  const flags = [`QoS ${message.qos}`, message.retain && "retained", message.duplicate && "sent again"];
  return (
    <>
      <DefinitionList
        pairs={[
          ["Arrived", clockTime(message.time)],
          ["Delivery", flags.filter(Boolean).join(", ")],
          ...message.properties,
        ]}
      />
      {message.userProperties.length > 0 && (
        <>
          <h4>User properties</h4>
          <DefinitionList label="User properties" pairs={message.userProperties} />
        </>
      )}
      <PayloadView payload={message.payload} size={message.size} />
    </>
  );
}
