import { Plug, Settings2, Unplug } from "lucide-react";
import type { ReactNode } from "react";
import { count } from "../format";
import { type Action, EMPTY_DRAFT, type Message, type Status } from "../model";
import { toHex } from "../payload";
import type { Shown } from "../store";
import { Badge, Facts, Name } from "../ui/Text";
import { Messages } from "./Messages";
import { OutcomeLine } from "./OutcomeLine";
import { type Composition, Publisher } from "./Publisher";
import { Subscriptions } from "./Subscriptions";

export const NEW_COMPOSITION: Composition = { mode: "publish", draft: EMPTY_DRAFT };
const PHASES = {
  connecting: ["info", "Connecting"],
  connected: ["good", "Connected"],
  closed: ["plain", "Not connected"],
} as const;

interface Props {
  shown: Shown;
  act: (action: Action) => void;
  onConnect: () => void;
  onEdit: () => void;
  composition: Composition;
  onCompose: (composition: Composition) => void;
  /** A topic to show in the tree. */
  topic?: string;
  /** More ways to fill in the payload. */
  sources?: ReactNode;
  /** More buttons about the connection. */
  children?: ReactNode;
}

/** All that can be seen of one connection, and done with it. */
export function Workbench({
  shown,
  act,
  onConnect,
  onEdit,
  composition,
  onCompose,
  topic,
  sources,
  children,
}: Props) {
  const { status } = shown;
  const reply = ({ responseTopic = "", correlationData, qos }: Message) => {
    const correlation = {
      correlationData: correlationData && toHex(correlationData),
      correlationEncoding: "hex",
    } as const;
    onCompose({ mode: "publish", draft: { ...EMPTY_DRAFT, topic: responseTopic, qos, ...correlation } });
    document.querySelector<HTMLElement>(".workbench textarea")?.focus();
  };
  return (
    <div className="workbench">
      <section className="card stack tight connection" aria-label="Connection">
        <div className="row">
          <Badge tone={PHASES[status.phase][0]}>{PHASES[status.phase][1]}</Badge>
          <span className="grow">
            <Name>{status.clientId}</Name>{" "}
            <small>
              MQTT {status.settings.version} at {status.settings.url}
            </small>
          </span>
          <small>
            {count(status.received)} received, {count(status.sent)} sent
          </small>
          <Buttons {...{ status, act, onConnect, onEdit }} />
          {children}
        </div>
        {status.ending ? <OutcomeLine outcome={status.ending} /> : <OutcomeLine outcome={status.connack} />}
        {status.phase === "connected" && <Facts label="Announced limits" pairs={status.limits} />}
      </section>
      <div className="stack">
        <Subscriptions status={status} act={act} />
        <Publisher status={status} act={act} composition={composition} onChange={onCompose}>
          {sources}
        </Publisher>
      </div>
      <Messages key={topic} shown={shown} act={act} onReply={reply} topic={topic} />
    </div>
  );
}

function Buttons({
  status,
  act,
  onConnect,
  onEdit,
}: { status: Status } & Pick<Props, "act" | "onConnect" | "onEdit">) {
  const isClosed = status.phase === "closed";
  const how = status.settings.version === "5.0" ? "with will" : "abruptly";
  return (
    <div className="row">
      <button
        className={isClosed ? "primary" : undefined}
        onClick={isClosed ? onConnect : () => act({ do: "disconnect", how: "normally" })}
      >
        {isClosed ? <Plug /> : <Unplug />} {isClosed ? "Connect" : "Disconnect"}
      </button>
      {status.phase === "connected" && status.settings.will && (
        <button onClick={() => act({ do: "disconnect", how })}>Disconnect with will</button>
      )}
      <button onClick={onEdit}>
        <Settings2 /> Settings
      </button>
    </div>
  );
}
