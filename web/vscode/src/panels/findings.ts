/** The panel of what a WeirMQ server knows about one client. */

import { ApiError } from "@weirmq/client/api";
import { Disposable, type Uri } from "vscode";
import { plain } from "../notify";
import type { Broker, Servers } from "../servers";
import { Page } from "./panel";

const REFRESH_MS = 2000;
const UNKNOWN = "It has not tried to connect since the server started, or that was long ago.";

const open = new Map<string, Page>();

export function showFindings(root: Uri, servers: Servers, place: Broker, id: string): void {
  const key = JSON.stringify([place.server, place.broker, id]);
  const known = open.get(key);
  if (known) return known.panel.reveal();
  let isAsking = false;
  const refresh = async () => {
    if (isAsking || !page.isVisible) return;
    isAsking = true;
    const answer = await servers.client(place, id).then(
      (client) => ({ client }),
      (error: Error) => {
        const status = error instanceof ApiError ? error.status : 0;
        // Wrong tokens count against this address.
        if (status === 401) clearInterval(timer);
        return { trouble: status === 404 ? `${error.message} ${UNKNOWN}` : error.message };
      },
    );
    page.send({ is: "client", broker: place.broker, id, ...answer });
    isAsking = false;
  };
  const page = new Page(root, `Findings: ${plain(id)}`, refresh);
  const timer = setInterval(() => void refresh(), REFRESH_MS);
  page.own(new Disposable(() => clearInterval(timer)), new Disposable(() => open.delete(key)));
  open.set(key, page);
}
