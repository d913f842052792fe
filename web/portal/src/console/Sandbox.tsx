import type { Schema } from "@weirmq/client/api";
import { Empty, Notice } from "@weirmq/client/ui/Text";
import { FlaskConical } from "lucide-react";
import { Link } from "wouter";
import { SnippetView } from "../connect/SnippetView";
import { Card, PageHead } from "../common/Page";
import { Console } from "./Console";

export function Sandbox({ signInState }: { signInState: Schema["Entrance"] }) {
  // A visitor has no way to get the server's own CA certificate.
  const listeners = signInState.sandbox_listeners.filter((listener) => !listener.own_ca);
  return (
    <>
      <PageHead
        title="Public sandbox"
        about={signInState.sandbox && "A broker for trying things out. It needs no account."}
      />
      {signInState.sandbox ? (
        <>
          <Notice tone="warn">
            <p>
              Anyone can read what you send here.{" "}
              {signInState.sign_up && !signInState.account && (
                <Link href="/sign-up">Get a private broker</Link>
              )}
            </p>
          </Notice>
          <Console
            scope="sandbox"
            broker={signInState.sandbox}
            about="One click connects to the sandbox and subscribes to hello/#."
            filter={{ filter: "hello/#", qos: 2 }}
            rateLimit={signInState.sandbox_rate ?? undefined}
          />
          {listeners.length > 0 && (
            <Card title="From your own code">
              <SnippetView
                listeners={listeners}
                topics={{ publish: "hello/world", subscribe: "hello/world" }}
              />
            </Card>
          )}
        </>
      ) : (
        <Empty icon={<FlaskConical />} title="This server has no sandbox">
          <p>
            Its operator can open one with <code>anonymous = &quot;sandbox&quot;</code> on a listener.
          </p>
        </Empty>
      )}
    </>
  );
}
