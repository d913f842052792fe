import type { Schema } from "@weirmq/client/api";
import { CopyButton } from "@weirmq/client/ui/Copy";
import { Choice, Select } from "@weirmq/client/ui/Fields";
import { Notice, Sentence } from "@weirmq/client/ui/Text";
import { Download } from "lucide-react";
import { useState } from "react";
import { CA_FILE, ESP32, MOSQUITTO, TOOLS } from "./snippets";
import { type Target, easiestFirst, isTls } from "./target";

interface Props extends Omit<Target, "listener"> {
  listeners: Schema["Listener"][];
  certificate?: string | null;
}

export function SnippetView({ listeners, certificate, ...target }: Props) {
  const [tool, setTool] = useState(MOSQUITTO);
  const [url, setUrl] = useState<string>();
  const usable = listeners.filter((one) => one.mutual_tls || !target.login?.hasCertificate);
  const supported = easiestFirst(usable.filter(tool.supports));
  // Firmware is hard to change later, so it starts with TLS.
  const defaultListener =
    (tool === ESP32 && supported.find((one) => isTls(one) && !one.mutual_tls)) || supported[0];
  const listener = supported.find((one) => one.url === url) ?? defaultListener;
  if (usable.length === 0)
    return (
      <Notice tone="warn">
        This credential has a certificate, and no listener asks for one. Give a listener `client_ca`.
      </Notice>
    );
  if (target.topics.publish === undefined && target.topics.subscribe === undefined)
    return (
      <Notice tone="warn">
        No topic was found that the access rules of this credential allow. Edit them below.
      </Notice>
    );
  return (
    <>
      <div className="row end spread">
        <Choice
          label="Client"
          options={TOOLS.map((one) => [one, one.name])}
          value={tool}
          onChange={setTool}
        />
        {listener && (
          <Select
            label="Address"
            options={supported.map((one) => [one.url, one.url])}
            value={listener.url}
            onChange={setUrl}
          />
        )}
      </div>
      {!listener ? (
        <Notice tone="warn">This server has only WebSocket addresses, which this client cannot use.</Notice>
      ) : (
        <>
          <p className="muted">
            <Sentence>{tool.setup}</Sentence>{" "}
            {listener.own_ca && `It needs the server's CA certificate beside it, as ${CA_FILE}. `}
            {listener.mutual_tls &&
              "Put the device's certificate and key beside it, as client.pem and client.key. "}
            {target.topics.publish === undefined &&
              "No topic was found on which this credential may publish, so it waits for a message from another."}
          </p>
          {listener.own_ca && certificate && <CertificateLink certificate={certificate} />}
          {tool.snippets({ listener, ...target }).map(({ title, note, code }) => (
            <div key={title} className="snippet">
              <div className="row spread">
                <small>{note ? `${title}. ${note}` : title}</small>
                <CopyButton what={title} text={code} />
              </div>
              <pre className="code" tabIndex={0} aria-label={title}>
                {code}
              </pre>
            </div>
          ))}
        </>
      )}
    </>
  );
}

export function CertificateLink({ certificate }: { certificate: string }) {
  return (
    <a
      className="button start"
      download={CA_FILE}
      href={`data:application/x-pem-file,${encodeURIComponent(certificate)}`}
    >
      <Download /> Download {CA_FILE}
    </a>
  );
}
