import { skipToken, useQuery } from "@tanstack/react-query";
import { type Schema, responseBody } from "@weirmq/client/api";
import { plural } from "@weirmq/client/format";
import { CopyButton, Copyable } from "@weirmq/client/ui/Copy";
import { Badge, Notice } from "@weirmq/client/ui/Text";
import { KeyRound } from "lucide-react";
import { Link } from "wouter";
import { useRoles } from "../access/RoleSelect";
import { usesClientId } from "../access/Rules";
import { ownAddress } from "../console/address";
import { Card, Loaded } from "../common/Page";
import { use } from "react";
import { ChangeButton, MayChange } from "../common/permission";
import { freshCredentials } from "../tabState";
import { api, useApiMutation, useApiQuery } from "../queries";
import { setUrlParameters, useUrlParameters } from "../urlState";
import { Credentials } from "./Credentials";
import { CertificateLink, SnippetView } from "./SnippetView";
import { type Target, easiestFirst } from "./target";

type Credential = Schema["Credential"];

const WITHOUT_CREDENTIAL: Omit<Target, "listener"> = {
  login: { username: "USERNAME", password: "PASSWORD", clientId: "CLIENT_ID", needsClientId: false },
  topics: { publish: "hello", subscribe: "hello" },
};
const KINDS: Record<string, string> = { mqtt: "TCP", mqtts: "TLS", ws: "WebSocket", wss: "Secure WebSocket" };

/** The credential that the URL names, or else the one that this tab made last, as the server has it now. */
function useShownCredential(broker: string): Credential | undefined {
  const fresh = freshCredentials.get(broker);
  const username = useUrlParameters().get("credential") ?? fresh?.username;
  const read = (path: { broker: string; username: string }) =>
    responseBody(api.GET("/api/v1/brokers/{broker}/credentials/{username}", { params: { path } }));
  const { data, error } = useQuery({
    queryKey: ["credential", broker, username],
    queryFn: username === undefined ? skipToken : () => read({ broker, username }),
  });
  const current = data ?? (fresh?.username === username ? fresh : undefined);
  if (!current || error?.status === 404) return undefined;
  // Another credential may have taken the name since.
  const isFresh = current.username === fresh?.username && current.created_at === fresh.created_at;
  return { ...current, password: isFresh ? fresh.password : undefined };
}

function toTarget(credential: Credential, roles: Schema["Role"][]): Omit<Target, "listener"> {
  const {
    username,
    password,
    client_id: clientId,
    pinned,
    acl,
    certificate_sha256,
    example_topics,
  } = credential;
  const role = roles.find(({ name }) => name === credential.role);
  const hasCertificate = !!certificate_sha256;
  return {
    login: {
      username,
      password: password ?? "PASSWORD",
      clientId,
      needsClientId: pinned || usesClientId(acl) || usesClientId(role?.acl),
      hasCertificate,
    },
    topics: {
      publish: example_topics?.publish ?? undefined,
      subscribe: example_topics?.subscribe ?? undefined,
    },
  };
}

export function Connect({ broker, isOperator }: { broker: Schema["Broker"]; isOperator: boolean }) {
  const mayChange = use(MayChange);
  const { name, messages_published } = broker;
  const read = useApiQuery(["server"], () => api.GET("/api/v1/server"));
  const listeners = read.data?.listeners.filter((listener) => (listener.broker ?? name) === name) ?? [];
  const roles = useRoles(name);
  const shown = useShownCredential(name);
  const choose = (username: string) => {
    setUrlParameters({ credential: username }, { replace: true });
    scrollTo({ top: 0 });
  };
  const show = (credential: Credential) => {
    freshCredentials.set(name, credential);
    choose(credential.username);
  };
  const generate = useApiMutation(
    () => api.POST("/api/v1/brokers/{broker}/credentials", { params: { path: { broker: name } }, body: {} }),
    show,
  );
  const progress =
    messages_published > 0 ? (
      <Badge tone="good">{plural(messages_published, "message")} published</Badge>
    ) : (
      <Badge>Waiting for a message</Badge>
    );
  return (
    <Loaded read={read}>
      {({ ca_certificate }) => (
        <>
          <div className="halves">
            <Card
              title="Credential"
              about={
                shown?.password
                  ? "Copy the password now. It is gone once you leave or reload the portal."
                  : "A client's credential selects this broker when it logs in."
              }
            >
              {shown ? (
                <CredentialValues credential={shown} />
              ) : (
                <>
                  <p>
                    Passwords are shown only once. {mayChange ? "Make" : "Ask an admin for"} a new credential
                    to get snippets that work as they are.
                  </p>
                  {generate.error && <Notice tone="bad">{generate.error.message}</Notice>}
                  <ChangeButton
                    className="primary start"
                    disabled={generate.isPending}
                    onClick={() => generate.mutate()}
                  >
                    <KeyRound /> Generate a credential
                  </ChangeButton>
                </>
              )}
            </Card>
            <Addresses listeners={listeners} certificate={ca_certificate} />
          </div>
          <Card
            title="Send a first message"
            about={
              mayChange && (
                <>
                  Open the <Link href="/console">browser client</Link> to see it arrive.
                </>
              )
            }
            actions={progress}
          >
            <SnippetView
              listeners={[...listeners, ownListener()]}
              certificate={ca_certificate}
              {...(shown ? toTarget(shown, roles) : WITHOUT_CREDENTIAL)}
            />
          </Card>
          <Credentials broker={name} isOperator={isOperator} onCreated={show} onChoose={choose} />
        </>
      )}
    </Loaded>
  );
}

function CredentialValues({ credential }: { credential: Credential }) {
  const { username, password, client_id, certificate_sha256, expired } = credential;
  const noPassword = certificate_sha256
    ? "None is needed with its client certificate."
    : "It was shown only once. Put it in place of PASSWORD.";
  return (
    <>
      <ul className="entries values">
        {Object.entries({ Username: username, Password: password, "Client id": client_id }).map(
          ([label, text]) => (
            <li key={label}>
              <small>{label}</small>
              {text ? <Copyable what={`the ${label.toLowerCase()}`} text={text} /> : noPassword}
            </li>
          ),
        )}
      </ul>
      {expired && <Notice tone="bad">This credential has expired. Edit it below to extend it.</Notice>}
    </>
  );
}

function ownListener(): Schema["Listener"] {
  return { url: ownAddress(), own_ca: false, mutual_tls: false };
}

function Addresses({
  listeners,
  certificate,
}: {
  listeners: Schema["Listener"][];
  certificate?: string | null;
}) {
  const own = ownListener();
  return (
    <Card title="Addresses">
      <ul className="entries values">
        {[...easiestFirst(listeners), own].map(({ url, own_ca, mutual_tls, broker }) => (
          <li key={url}>
            <small>{url === own.url ? "The portal's port" : KINDS[url.split(":")[0] ?? ""]}</small>
            <Copyable what={url} text={url} />
            {own_ca && <Badge>own CA</Badge>}
            {broker && <Badge>only this broker</Badge>}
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
