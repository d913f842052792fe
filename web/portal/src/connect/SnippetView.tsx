import type { Schema } from "@weirmq/client/api";
import { CopyButton } from "@weirmq/client/ui/Copy";
import { Choice, Select } from "@weirmq/client/ui/Fields";
import { Notice } from "@weirmq/client/ui/Text";
import { Download } from "lucide-react";
import { useState } from "react";
import { CA_FILE, ESP32, MOSQUITTO, TOOLS, type Target, easiestFirst, isTls } from "./snippets";

interface Props extends Omit<Target, "listener"> {
  listeners: Schema["Listener"][];
  certificate?: string | null;
}

export function SnippetView({ listeners, certificate, ...target }: Props) {
  const [tool, setTool] = useState(MOSQUITTO);
  const [url, setUrl] = useState<string>();
  const supported = easiestFirst(listeners.filter(tool.supports));
  // Firmware is hard to change later, so it starts with TLS.
  const defaultListener =
    (tool === ESP32 && supported.find((one) => isTls(one) && !one.mutual_tls)) || supported[0];
  const listener = supported.find((one) => one.url === url) ?? defaultListener;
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
            {tool.setup} {listener.own_ca && `It needs the server's CA certificate beside it, as ${CA_FILE}.`}
          </p>
          {listener.own_ca && certificate && <CertificateLink certificate={certificate} />}
          {tool.snippets({ listener, ...target }).map(({ title, code }) => (
            <div key={title} className="snippet">
              <div className="row spread">
                <small>{title}</small>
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
