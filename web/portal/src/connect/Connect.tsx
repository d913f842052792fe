import type { Schema } from "@weirmq/client/api";
import { plural } from "@weirmq/client/format";
import { CopyButton, Copyable } from "@weirmq/client/ui/Copy";
import { Badge, Notice } from "@weirmq/client/ui/Text";
import { KeyRound } from "lucide-react";
import { useState } from "react";
import { Link } from "wouter";
import { ownAddress } from "../console/Console";
import { Card, Loaded } from "../common/Page";
import { freshCredentials } from "../tabState";
import { api, useApiMutation, useApiQuery } from "../queries";
import { Credentials } from "./Credentials";
import { CertificateLink, SnippetView } from "./SnippetView";
import { easiestFirst } from "./snippets";

type Credential = Schema["Credential"];

const PLACEHOLDER_LOGIN = {
  username: "USERNAME",
  password: "PASSWORD",
  clientId: "CLIENT_ID",
  isPinned: false,
};
const KINDS: Record<string, string> = { mqtt: "TCP", mqtts: "TLS", ws: "WebSocket", wss: "Secure WebSocket" };

export function Connect({ broker: { name, messages_published } }: { broker: Schema["Broker"] }) {
  const read = useApiQuery(["server"], () => api.GET("/api/v1/server"));
  const [fresh, setFresh] = useState(freshCredentials.get(name));
  const show = (credential?: Credential) => {
    if (credential) freshCredentials.set(name, credential);
    else freshCredentials.delete(name);
    setFresh(credential);
    if (credential) scrollTo({ top: 0 });
  };
  const generate = useApiMutation(
    () => api.POST("/api/v1/brokers/{broker}/credentials", { params: { path: { broker: name } }, body: {} }),
    show,
  );
  const login = fresh
    ? {
        username: fresh.username,
        password: fresh.password ?? "PASSWORD",
        clientId: fresh.client_id,
        isPinned: fresh.pinned,
      }
    : PLACEHOLDER_LOGIN;
  const progress =
    messages_published > 0 ? (
      <Badge tone="good">{plural(messages_published, "message")} published</Badge>
    ) : (
      <Badge>Waiting for a message</Badge>
    );
  return (
    <Loaded read={read}>
      {({ listeners, ca_certificate }) => (
        <>
          <div className="halves">
            <Card
              title="Credential"
              about={
                fresh?.password
                  ? "Copy the password now. It is gone once you leave or reload the portal."
                  : "A client's credential selects this broker when it logs in."
              }
            >
              {fresh ? (
                <ul className="entries values">
                  {Object.entries({
                    Username: fresh.username,
                    Password: fresh.password,
                    "Client id": fresh.client_id,
                  }).map(([label, text]) => (
                    <li key={label}>
                      <small>{label}</small>
                      {text ? (
                        <Copyable what={`the ${label.toLowerCase()}`} text={text} />
                      ) : (
                        "The one that you chose"
                      )}
                    </li>
                  ))}
                </ul>
              ) : (
                <>
                  <p>
                    Passwords are shown only once. Make a new credential to get snippets that work as they
                    are.
                  </p>
                  {generate.error && <Notice tone="bad">{generate.error.message}</Notice>}
                  <button
                    className="primary start"
                    disabled={generate.isPending}
                    onClick={() => generate.mutate()}
                  >
                    <KeyRound /> Generate a credential
                  </button>
                </>
              )}
            </Card>
            <Addresses listeners={listeners} certificate={ca_certificate} />
          </div>
          <Card
            title="Send a first message"
            about={
              <>
                Open the <Link href="/console">browser client</Link> to see it arrive.
              </>
            }
            actions={progress}
          >
            <SnippetView listeners={listeners} certificate={ca_certificate} login={login} topic="hello" />
          </Card>
          <Credentials
            broker={name}
            onCreated={show}
            onRevoked={(username) => username === fresh?.username && show()}
          />
        </>
      )}
    </Loaded>
  );
}

function Addresses({
  listeners,
  certificate,
}: {
  listeners: Schema["Listener"][];
  certificate?: string | null;
}) {
  const own = { url: ownAddress(), own_ca: false, mutual_tls: false };
  return (
    <Card title="Addresses">
      <ul className="entries values">
        {[...easiestFirst(listeners), own].map(({ url, own_ca, mutual_tls }) => (
          <li key={url}>
            <small>{url === own.url ? "The portal's port" : KINDS[url.split(":")[0] ?? ""]}</small>
            <Copyable what={url} text={url} />
            {own_ca && <Badge>own CA</Badge>}
            {mutual_tls && <Badge tone="warn">client certificate</Badge>}
          </li>
        ))}
      </ul>
      {certificate && (
        <div className="row">
          <CertificateLink certificate={certificate} />
          <CopyButton what="the CA certificate" text={certificate} />
        </div>
      )}
    </Card>
  );
}
