import { Store } from "@weirmq/client/store";
import { Empty } from "@weirmq/client/ui/Text";
import { NEW_COMPOSITION, Workbench } from "@weirmq/client/views/ConnectionView";
import { File, Plug, Radio, TextSelect } from "lucide-react";
import { useState, useSyncExternalStore } from "react";
import type { Profile } from "../model";
import { ProfileForm } from "./ProfileForm";
import { send, useLetters } from "./host";

const store = new Store();

export function ConnectionPage() {
  const [shown] = useSyncExternalStore(store.listen, store.all);
  const [profile, setProfile] = useState<Profile>();
  const [editing, setEditing] = useState<Profile>();
  const [composition, setComposition] = useState(NEW_COMPOSITION);
  const [topic, setTopic] = useState<string>();
  useLetters((letter) => {
    if (letter.is === "state") {
      setProfile(letter.profile);
      if (letter.update) store.apply(letter.update);
      // After it has been drawn.
      setTimeout(() => send({ is: "seen" }));
    }
    if (letter.is === "edit") setEditing(letter.profile);
    if (letter.is === "file")
      setEditing((old) => old && { ...old, tls: { ...old.tls, [letter.field]: letter.path } });
    if (letter.is === "saved") setEditing(undefined);
    if (letter.is === "compose") setComposition(letter.composition);
    if (letter.is === "topic") setTopic(letter.topic);
  });
  const cancel = () => {
    setEditing(undefined);
    send({ is: "cancel" });
  };
  const [connect, edit] = [() => send({ is: "connect" }), () => send({ is: "edit" })];
  if (editing) return <ProfileForm profile={editing} onChange={setEditing} onCancel={cancel} />;
  if (shown) {
    return (
      <Workbench
        shown={shown}
        act={(action) => send({ is: "act", action })}
        onConnect={connect}
        onEdit={edit}
        topic={topic}
        composition={composition}
        onCompose={(composition) => {
          setComposition(composition);
          send({ is: "compose", composition });
        }}
        sources={
          <div className="row">
            <button type="button" className="quiet" onClick={() => send({ is: "fill", from: "selection" })}>
              <TextSelect /> Use the selection
            </button>
            <button type="button" className="quiet" onClick={() => send({ is: "fill", from: "file" })}>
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
