import { Store } from "@weirmq/client/store";
import { Empty, Notice } from "@weirmq/client/ui/Text";
import { EMPTY_PUBLISH_FORM, ConnectionView } from "@weirmq/client/views/ConnectionView";
import { File, Plug, Radio, TextSelect } from "lucide-react";
import { useState, useSyncExternalStore } from "react";
import type { Profile } from "../model";
import { ProfileForm } from "./ProfileForm";
import { send, useHostMessages } from "./host";

const store = new Store();

export function ConnectionPage() {
  const [connection] = useSyncExternalStore(store.listen, store.all);
  const [profile, setProfile] = useState<Profile>();
  const [editing, setEditing] = useState<Profile>();
  const [editNotice, setEditNotice] = useState<string>();
  const [isOutdated, setOutdated] = useState(false);
  const [publishForm, setPublishForm] = useState(EMPTY_PUBLISH_FORM);
  const [topic, setTopic] = useState<string>();
  useHostMessages((message) => {
    if (message.type === "state") {
      setProfile(message.profile);
      setOutdated(message.isOutdated);
      if (message.update) store.apply(message.update);
      // Acknowledge after the update has been rendered.
      setTimeout(() => send({ type: "seen" }));
    }
    if (message.type === "edit") {
      setEditing(message.profile);
      setEditNotice(message.notice);
    }
    if (message.type === "file")
      setEditing((old) => old && { ...old, tls: { ...old.tls, [message.field]: message.path } });
    if (message.type === "saved") setEditing(undefined);
    if (message.type === "compose") setPublishForm(message.form);
    if (message.type === "topic") setTopic(message.topic);
  });
  const cancel = () => {
    setEditing(undefined);
    send({ type: "cancel" });
  };
  const connect = () => send({ type: "connect" });
  const edit = () => send({ type: "edit" });
  if (editing)
    return <ProfileForm profile={editing} notice={editNotice} onChange={setEditing} onCancel={cancel} />;
  if (connection && profile) {
    const notice = (
      <Notice tone="warn">
        <p className="grow">
          The settings have changed.{" "}
          {connection.status.phase === "closed" ? "The last connection used" : "This connection still uses"}{" "}
          the old ones, and the next goes to {profile.settings.url}.
        </p>
        {connection.status.phase !== "closed" && <button onClick={connect}>Reconnect</button>}
      </Notice>
    );
    return (
      <ConnectionView
        connection={connection}
        dispatch={(action) => send({ type: "act", action })}
        onConnect={connect}
        onEdit={edit}
        notice={isOutdated && notice}
        topic={topic}
        publishForm={publishForm}
        onPublishFormChange={(publishForm) => {
          setPublishForm(publishForm);
          send({ type: "compose", form: publishForm });
        }}
        payloadSources={
          <div className="row">
            <button type="button" className="quiet" onClick={() => send({ type: "fill", from: "selection" })}>
              <TextSelect /> Use the selection
            </button>
            <button type="button" className="quiet" onClick={() => send({ type: "fill", from: "file" })}>
              <File /> Use the file
            </button>
          </div>
        }
      />
    );
  }
  return (
    profile && (
      <Empty icon={<Radio />} title={profile.settings.name}>
        <p>
          MQTT {profile.settings.version} at {profile.settings.url}
        </p>
        <div className="row">
          <button className="primary" onClick={connect}>
            <Plug /> Connect
          </button>
          <button onClick={edit}>Settings</button>
        </div>
      </Empty>
    )
  );
}
