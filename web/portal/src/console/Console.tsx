import type { ApiError } from "@weirmq/client/api";
import { type Filter, type Settings, newSettings, randomHex } from "@weirmq/client/model";
import { Dialog } from "@weirmq/client/ui/Dialog";
import { Form, IconButton } from "@weirmq/client/ui/Fields";
import { Empty, Notice } from "@weirmq/client/ui/Text";
import type { Composition } from "@weirmq/client/views/Publisher";
import { SettingsFields } from "@weirmq/client/views/SettingsFields";
import { NEW_COMPOSITION, Workbench } from "@weirmq/client/views/ConnectionView";
import { Plug, Plus, Radio, X } from "lucide-react";
import { useState, useSyncExternalStore } from "react";
import { hub, store } from "../tabState";

/** Each holds up to 32 MiB of messages. */
const MAX_CONNECTIONS = 8;

/** By place: the connection that was last looked at. By id: what was being written. */
const chosenIds = new Map<string, string>();
const compositions = new Map<string, Composition>();

/** MQTT over WebSocket on the portal's own port. */
export function ownAddress(): string {
  return `${location.origin.replace(/^http/, "ws")}/mqtt`;
}

interface Props {
  /** Connections are listed only in the place where they were made. */
  place: string;
  title: string;
  about: string;
  /** What one click subscribes to. */
  filter: Filter;
  /** Fills in a login, where the settings need one. */
  prepare: (settings: Settings) => Promise<Settings>;
  usernameHint?: string;
}

export function Console({ place, title, about, filter, prepare, usernameHint }: Props) {
  const all = useSyncExternalStore(store.listen, store.all).filter(({ id }) => id.startsWith(`${place}/`));
  const [, redraw] = useState({});
  const [editing, setEditing] = useState<{ id: string; settings: Settings }>();
  const [error, setError] = useState<ApiError>();
  const shown = all.find(({ id }) => id === chosenIds.get(place)) ?? all.at(-1);
  const remember = <T,>(map: Map<string, T>, key: string, value: T) => redraw(new Map(map.set(key, value)));
  const blank = () => ({
    id: `${place}/${randomHex(8)}`,
    settings: newSettings({
      name: all.length > 0 ? `Client ${all.length + 1}` : "Browser",
      url: ownAddress(),
    }),
  });
  const connect = ({ id, settings }: { id: string; settings: Settings }, subscriptions?: Filter[]) => {
    setEditing(undefined);
    setError(undefined);
    prepare(settings).then((prepared) => {
      hub.act(id, { do: "connect", settings: prepared, subscriptions });
      remember(chosenIds, place, id);
    }, setError);
  };
  return (
    <>
      {error && <Notice tone="bad">{error.message}</Notice>}
      {shown ? (
        <>
          <div className="row" role="group" aria-label="Connections">
            {all.map(({ id, status }) => (
              <button
                key={id}
                className={`chip ${status.phase}`}
                aria-pressed={id === shown.id}
                onClick={() => remember(chosenIds, place, id)}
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
          <Workbench
            key={shown.id}
            shown={shown}
            act={(action) => hub.act(shown.id, action)}
            onConnect={() => connect({ id: shown.id, settings: shown.status.settings })}
            onEdit={() => setEditing({ id: shown.id, settings: shown.status.settings })}
            composition={compositions.get(shown.id) ?? NEW_COMPOSITION}
            onCompose={(composition) => remember(compositions, shown.id, composition)}
          >
            <IconButton label="Remove this connection" onClick={() => hub.act(shown.id, { do: "remove" })}>
              <X />
            </IconButton>
          </Workbench>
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
