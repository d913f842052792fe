import { withoutLoginInAddress } from "@weirmq/client/address";
import {
  type ConnectionSettings,
  type Login,
  type SubscriptionRequest,
  newSettings,
  randomHex,
} from "@weirmq/client/model";
import { Dialog } from "@weirmq/client/ui/Dialog";
import { Check, Form, IconButton } from "@weirmq/client/ui/Fields";
import { Empty, Notice } from "@weirmq/client/ui/Text";
import { ConnectionView, EMPTY_PUBLISH_FORM } from "@weirmq/client/views/ConnectionView";
import type { PublishForm } from "@weirmq/client/views/Publisher";
import { SettingsFields } from "@weirmq/client/views/SettingsFields";
import { Plug, Plus, Radio, X } from "lucide-react";
import { useRef, useState, useSyncExternalStore } from "react";
import { useSignInState } from "../queries";
import { connectionManager, store } from "../tabState";
import { describeDetour, ownAddress } from "./address";
import { awaitingPassword } from "./savedConnections";

/** Each holds up to 32 MiB of messages. */
const MAX_CONNECTIONS = 8;

/** By scope: the id of the selected connection. */
const selectedIds = new Map<string, string>();
/** By connection id: the contents of its publish form. */
const publishForms = new Map<string, PublishForm>();

interface Draft {
  id: string;
  settings: ConnectionSettings;
}

interface Props {
  /** Connections are listed only in the scope (a broker, or the sandbox) in which they were opened. */
  scope: string;
  /** The broker whose page this is. */
  broker: string;
  about: string;
  /** What one click subscribes to. */
  filter: SubscriptionRequest;
  /** The publishes a second that its plan allows. */
  rateLimit?: number;
  /** Gives a login for settings without one. Without it, they connect anonymously. */
  supplyLogin?: () => Promise<Login>;
}

export function Console({ scope, broker, about, filter, rateLimit, supplyLogin }: Props) {
  const all = useSyncExternalStore(store.listen, store.all).filter(({ id }) => id.startsWith(`${scope}/`));
  const signInState = useSignInState().data;
  const [, redraw] = useState({});
  const [editing, setEditing] = useState<Draft>();
  const [error, setError] = useState<string>();
  const isPreparing = useRef(false);
  const selected = all.find(({ id }) => id === selectedIds.get(scope)) ?? all.at(-1);
  const detour =
    selected &&
    signInState &&
    describeDetour(selected.status.settings, { broker, suppliesLogin: !!supplyLogin }, signInState);
  const remember = <T,>(map: Map<string, T>, key: string, value: T) => {
    map.set(key, value);
    redraw({});
  };
  const edit = (draft?: Draft) => {
    setError(undefined);
    setEditing(draft);
  };
  const blank = () => ({
    id: `${scope}/${randomHex(8)}`,
    settings: newSettings({
      name: all.length > 0 ? `Client ${all.length + 1}` : "Browser",
      url: ownAddress(),
    }),
  });
  const connect = async (draft: Draft, subscriptions?: SubscriptionRequest[]) => {
    if (isPreparing.current) return;
    isPreparing.current = true;
    try {
      const settings = withoutLoginInAddress(draft.settings);
      const login = await loginFor(settings, supplyLogin);
      awaitingPassword.delete(draft.id);
      connectionManager.dispatch(draft.id, { type: "connect", settings, login, subscriptions });
      remember(selectedIds, scope, draft.id);
      edit(undefined);
    } catch (cause) {
      setError((cause as Error).message);
    } finally {
      isPreparing.current = false;
    }
  };
  const reconnect = (draft: Draft) => (awaitingPassword.has(draft.id) ? edit(draft) : void connect(draft));
  const failure = error && <Notice tone="bad">{error}</Notice>;
  return (
    <>
      {!editing && failure}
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
                <span>{status.settings.name}</span>
              </button>
            ))}
            <button className="quiet" disabled={all.length >= MAX_CONNECTIONS} onClick={() => edit(blank())}>
              <Plus /> New connection
            </button>
          </div>
          <ConnectionView
            key={selected.id}
            connection={selected}
            dispatch={(action) => connectionManager.dispatch(selected.id, action)}
            onConnect={() => reconnect({ id: selected.id, settings: selected.status.settings })}
            onEdit={() => edit({ id: selected.id, settings: selected.status.settings })}
            publishForm={publishForms.get(selected.id) ?? EMPTY_PUBLISH_FORM}
            onPublishFormChange={(form) => remember(publishForms, selected.id, form)}
            notice={detour && <Notice tone="warn">{detour}</Notice>}
            rateLimit={detour ? undefined : rateLimit}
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
          <Empty icon={<Radio />} title="An MQTT client in your browser">
            <p>{about}</p>
            <div className="row">
              <button className="primary" onClick={() => void connect(blank(), [filter])}>
                <Plug /> Connect
              </button>
              <button onClick={() => edit(blank())}>Choose settings</button>
            </div>
          </Empty>
        </div>
      )}
      {editing && (
        <Dialog wide title="Connection" onClose={() => edit(undefined)}>
          <Form onSubmit={() => void connect(editing)}>
            {awaitingPassword.has(editing.id) && (
              <Notice>A password is not kept across a reload. Type it again.</Notice>
            )}
            <SettingsFields
              settings={editing.settings}
              onChange={(settings) => setEditing({ ...editing, settings })}
              urlHint="Any broker's WebSocket address."
              usernameHint={
                supplyLogin && !editing.settings.isAnonymous
                  ? "Left empty, the portal logs in for you."
                  : undefined
              }
            >
              {supplyLogin && editing.settings.username === "" && (
                <Check
                  label="Connect without a login"
                  value={editing.settings.isAnonymous}
                  onChange={(isAnonymous) =>
                    setEditing({ ...editing, settings: { ...editing.settings, isAnonymous } })
                  }
                />
              )}
            </SettingsFields>
            {failure}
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

/** Throws an error for the user if the settings rely on the portal's login and cannot have it. */
async function loginFor(
  settings: ConnectionSettings,
  supplyLogin: Props["supplyLogin"],
): Promise<Login | undefined> {
  if (!supplyLogin || settings.username || settings.isAnonymous) return undefined;
  if (settings.url !== ownAddress()) {
    throw new Error(
      `The portal sends its login only to ${ownAddress()}. For another address, give a username or tick "Connect without a login".`,
    );
  }
  if (settings.password)
    throw new Error("Give the username that goes with this password, or leave both empty.");
  return supplyLogin();
}
