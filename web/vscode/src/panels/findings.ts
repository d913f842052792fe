/** The panel of what a WeirMQ server knows about one client. */

import { ApiError } from "@weirmq/client/api";
import { Disposable, type Uri } from "vscode";
import { sanitize } from "../notify";
import type { Broker, Servers } from "../servers";
import { Panel } from "./panel";

const REFRESH_MS = 2000;
const UNKNOWN = "It has not tried to connect since the server started, or that was long ago.";

const open = new Map<string, Panel>();

export function showFindings(root: Uri, servers: Servers, target: Broker, id: string): void {
  const key = JSON.stringify([target.server, target.broker, id]);
  const known = open.get(key);
  if (known) return known.panel.reveal();
  let isLoading = false;
  const refresh = async () => {
    if (isLoading || !page.isVisible) return;
    isLoading = true;
    const answer = await servers.client(target, id).then(
      (client) => ({ client }),
      (error: Error) => {
        const status = error instanceof ApiError ? error.status : 0;
        return { error: status === 404 ? `${error.message} ${UNKNOWN}` : error.message };
      },
    );
    page.send({ type: "client", broker: target.broker, id, ...answer });
    isLoading = false;
  };
  const page = new Panel(root, `Findings: ${sanitize(id)}`, refresh);
  const timer = setInterval(() => void refresh(), REFRESH_MS);
  page.own(new Disposable(() => clearInterval(timer)), new Disposable(() => open.delete(key)));
  open.set(key, page);
}
