import { Plug, Settings2, Unplug } from "lucide-react";
import { type ReactNode, useEffect, useRef } from "react";
import { count } from "../format";
import { type Action, EMPTY_DRAFT, type Message, type ConnectionStatus } from "../model";
import { toHex, visible } from "../payload";
import type { ConnectionState } from "../store";
import { Badge, DefinitionList, Name } from "../ui/Text";
import { Messages } from "./Messages";
import { OutcomeLine } from "./OutcomeLine";
import { type PublishForm, Publisher } from "./Publisher";
import { Subscriptions } from "./Subscriptions";

export const EMPTY_PUBLISH_FORM: PublishForm = { mode: "publish", draft: EMPTY_DRAFT };
const PHASES = {
  connecting: ["info", "Connecting"],
  connected: ["good", "Connected"],
  closed: ["plain", "Not connected"],
} as const;

interface Props {
  connection: ConnectionState;
  dispatch: (action: Action) => void;
  onConnect: () => void;
  onEdit: () => void;
  publishForm: PublishForm;
  onPublishFormChange: (publishForm: PublishForm) => void;
  /** What the user must know about where this connection leads. */
  notice?: ReactNode;
  /** The publishes a second that the broker is known to allow. */
  rateLimit?: number;
  /** A topic to show in the tree. */
  topic?: string;
  /** More ways to fill in the payload. */
  payloadSources?: ReactNode;
  /** More buttons about the connection. */
  children?: ReactNode;
}

/** One connection's status, subscriptions, publish form and messages. */
export function ConnectionView({
  connection,
  dispatch,
  onConnect,
  onEdit,
  publishForm,
  onPublishFormChange,
  notice,
  rateLimit,
  topic,
  payloadSources,
  children,
}: Props) {
  const { status } = connection;
  const outcome = status.closeReason ?? status.connack;
  const reply = ({ responseTopic = "", correlationData, qos }: Message) => {
    const correlation = {
      correlationData: correlationData && toHex(correlationData),
      correlationEncoding: "hex",
    } as const;
    onPublishFormChange({
      mode: "publish",
      draft: { ...EMPTY_DRAFT, topic: responseTopic, qos, ...correlation },
    });
    document.querySelector<HTMLElement>(".connection-view textarea")?.focus();
  };
  return (
    <div className="connection-view">
      <section className="card stack tight connection" aria-label="Connection">
        <div className="row">
          <Badge tone={PHASES[status.phase][0]}>{PHASES[status.phase][1]}</Badge>
          <span className="grow">
            <Name>{status.clientId}</Name>{" "}
            <small>
              MQTT {status.settings.version} at {visible(status.settings.url)}
            </small>
          </span>
          <small>
            {count(status.received)} received, {count(status.sent)} sent
          </small>
          <Buttons {...{ status, dispatch, onConnect, onEdit }} />
          {children}
        </div>
        {notice}
        {(outcome || status.phase !== "closed") && <OutcomeLine outcome={outcome} />}
        {status.phase === "connected" && <DefinitionList label="Announced limits" pairs={status.limits} />}
      </section>
      <Publisher
        status={status}
        dispatch={dispatch}
        form={publishForm}
        onChange={onPublishFormChange}
        rateLimit={rateLimit}
      >
        {payloadSources}
      </Publisher>
      <div className="stack">
        <Subscriptions status={status} dispatch={dispatch} />
        <Messages key={topic} connection={connection} dispatch={dispatch} onReply={reply} topic={topic} />
      </div>
    </div>
  );
}

function Buttons({
  status,
  dispatch,
  onConnect,
  onEdit,
}: { status: ConnectionStatus } & Pick<Props, "dispatch" | "onConnect" | "onEdit">) {
  const isClosed = status.phase === "closed";
  const how = status.settings.version === "5.0" ? "with will" : "abruptly";
  const toggle = useRef<HTMLButtonElement>(null);
  useEffect(() => {
    // This view has replaced the button that had the focus.
    if (document.hasFocus() && document.activeElement === document.body) toggle.current?.focus();
  }, []);
  return (
    <div className="row">
      <button
        ref={toggle}
        className={isClosed ? "primary" : undefined}
        onClick={isClosed ? onConnect : () => dispatch({ type: "disconnect", how: "normally" })}
      >
        {isClosed ? <Plug /> : <Unplug />} {isClosed ? "Connect" : "Disconnect"}
      </button>
      {status.phase === "connected" && status.settings.will && (
        <button onClick={() => dispatch({ type: "disconnect", how })}>Disconnect with will</button>
      )}
      <button onClick={onEdit}>
        <Settings2 /> Settings
      </button>
    </div>
  );
}
