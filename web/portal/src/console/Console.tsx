import type { ApiError } from "@weirmq/client/api";
import {
  type SubscriptionRequest,
  type ConnectionSettings,
  newSettings,
  randomHex,
} from "@weirmq/client/model";
import { Dialog } from "@weirmq/client/ui/Dialog";
import { Form, IconButton } from "@weirmq/client/ui/Fields";
import { Empty, Notice } from "@weirmq/client/ui/Text";
import type { PublishForm } from "@weirmq/client/views/Publisher";
import { SettingsFields } from "@weirmq/client/views/SettingsFields";
import { EMPTY_PUBLISH_FORM, ConnectionView } from "@weirmq/client/views/ConnectionView";
import { Plug, Plus, Radio, X } from "lucide-react";
import { useState, useSyncExternalStore } from "react";
import { connectionManager, store } from "../tabState";

/** Each holds up to 32 MiB of messages. */
const MAX_CONNECTIONS = 8;

/** By scope: the id of the selected connection. */
const selectedIds = new Map<string, string>();
/** By connection id: the contents of its publish form. */
const publishForms = new Map<string, PublishForm>();

/** MQTT over WebSocket on the portal's own port. */
export function ownAddress(): string {
  return `${location.origin.replace(/^http/, "ws")}/mqtt`;
}

interface Props {
  /** Connections are listed only in the scope (a broker, or the sandbox) in which they were opened. */
  scope: string;
  title: string;
  about: string;
  /** What one click subscribes to. */
  filter: SubscriptionRequest;
  /** Fills in a login, where the settings need one. */
  prepare: (settings: ConnectionSettings) => Promise<ConnectionSettings>;
  usernameHint?: string;
}

export function Console({ scope, title, about, filter, prepare, usernameHint }: Props) {
  const all = useSyncExternalStore(store.listen, store.all).filter(({ id }) => id.startsWith(`${scope}/`));
  const [, redraw] = useState({});
  const [editing, setEditing] = useState<{ id: string; settings: ConnectionSettings }>();
  const [error, setError] = useState<ApiError>();
  const selected = all.find(({ id }) => id === selectedIds.get(scope)) ?? all.at(-1);
  const remember = <T,>(map: Map<string, T>, key: string, value: T) => {
    map.set(key, value);
    redraw({});
  };
  const blank = () => ({
    id: `${scope}/${randomHex(8)}`,
    settings: newSettings({
      name: all.length > 0 ? `Client ${all.length + 1}` : "Browser",
      url: ownAddress(),
    }),
  });
  const connect = (
    { id, settings }: { id: string; settings: ConnectionSettings },
    subscriptions?: SubscriptionRequest[],
  ) => {
    setEditing(undefined);
    setError(undefined);
    prepare(settings).then((prepared) => {
      connectionManager.dispatch(id, { type: "connect", settings: prepared, subscriptions });
      remember(selectedIds, scope, id);
    }, setError);
  };
  return (
    <>
      {error && <Notice tone="bad">{error.message}</Notice>}
      {selected ? (
        <>
          <div className="row" role="group" aria-label="Connections">
            {all.map(({ id, status }) => (
              <button
                key={id}
                className={`chip ${status.phase}`}
                aria-pressed={id === selected.id}
                onClick={() => remember(selectedIds, scope, id)}
              >
                {status.settings.name}
              </button>
            ))}
            <button
              className="quiet"
              disabled={all.length >= MAX_CONNECTIONS}
              onClick={() => setEditing(blank())}
            >
              <Plus /> New connection
            </button>
          </div>
          <ConnectionView
            key={selected.id}
            connection={selected}
            dispatch={(action) => connectionManager.dispatch(selected.id, action)}
            onConnect={() => connect({ id: selected.id, settings: selected.status.settings })}
            onEdit={() => setEditing({ id: selected.id, settings: selected.status.settings })}
            publishForm={publishForms.get(selected.id) ?? EMPTY_PUBLISH_FORM}
            onPublishFormChange={(form) => remember(publishForms, selected.id, form)}
          >
            <IconButton
              label="Remove this connection"
              onClick={() => connectionManager.dispatch(selected.id, { type: "remove" })}
            >
              <X />
            </IconButton>
          </ConnectionView>
        </>
      ) : (
        <div className="card">
          <Empty icon={<Radio />} title={title}>
            <p>{about}</p>
            <div className="row">
              <button className="primary" onClick={() => connect(blank(), [filter])}>
                <Plug /> Connect
              </button>
              <button onClick={() => setEditing(blank())}>Choose settings</button>
            </div>
          </Empty>
        </div>
      )}
      {editing && (
        <Dialog wide title="Connection" onClose={() => setEditing(undefined)}>
          <Form onSubmit={() => connect(editing)}>
            <SettingsFields
              settings={editing.settings}
              onChange={(settings) => setEditing({ ...editing, settings })}
              urlHint={`Any broker's WebSocket address. ${usernameHint ?? ""}`}
            />
            <div className="row last">
              <button className="primary">
                <Plug /> Connect
              </button>
            </div>
          </Form>
        </Dialog>
      )}
    </>
  );
}
