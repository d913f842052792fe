/** The WeirMQ servers that the user has a token for. */

import { type Api, ApiError, type Schema, responseBody, createApi } from "@weirmq/client/api";
import { randomHex } from "@weirmq/client/model";
import type { ExtensionContext } from "vscode";
import { newProfile } from "./connections";
import type { Profile } from "./model";
import { SavedList } from "./storage";

const REQUEST_TIMEOUT_MS = 10_000;
/** The most brokers or clients that one request lists. */
export const MAX_LISTED = 200;

/** `server` is the address of its portal, which is also its id. */
export interface Broker {
  server: string;
  broker: string;
}

export class Servers {
  readonly saved: SavedList<{ id: string }, { token: string }>;

  constructor(context: ExtensionContext) {
    this.saved = new SavedList(context, "servers");
  }

  /** It is saved only if the token works. */
  async add(server: string, token: string): Promise<void> {
    const answer: unknown = await responseBody(open(server, token).GET("/api/v1/server")).catch(
      (error: unknown) => {
        if (error instanceof ApiError && error.status !== 404) throw error;
      },
    );
    if (!answer) throw new Error(`${server} does not answer as WeirMQ does. Give the address of its portal.`);
    await this.saved.put({ id: server }, { token });
  }

  async brokers(server: string, search = "") {
    const params = { query: { search, limit: MAX_LISTED } };
    return responseBody((await this.#api(server)).GET("/api/v1/brokers", { params }));
  }

  /** Those with findings come first. */
  async clients({ server, broker }: Broker, search = "") {
    const params = {
      path: { broker },
      query: { search, sort: "trouble", all: true, limit: MAX_LISTED },
    } as const;
    return responseBody((await this.#api(server)).GET("/api/v1/brokers/{broker}/clients", { params }));
  }

  async client({ server, broker }: Broker, id: string): Promise<Schema["Client"]> {
    const params = { path: { broker, client_id: id } };
    return responseBody(
      (await this.#api(server)).GET("/api/v1/brokers/{broker}/clients/{client_id}", { params }),
    );
  }

  /** It connects through the portal's port, the one address that is known to be reachable and trusted. */
  async makeProfile({ server, broker }: Broker): Promise<Profile> {
    const request = { params: { path: { broker } }, body: { username: `vscode-${randomHex(4)}` } };
    const made = await responseBody(
      (await this.#api(server)).POST("/api/v1/brokers/{broker}/credentials", request),
    );
    const { username, password } = made;
    return {
      ...newProfile({
        name: broker,
        url: `${server.replace(/^http/, "ws")}/mqtt`,
        username,
        password: password ?? "",
      }),
      subscriptions: [{ filter: "#", qos: 1 }],
      credential: { server, broker, username },
    };
  }

  async revoke({ server, ...path }: NonNullable<Profile["credential"]>): Promise<void> {
    const api = await this.#api(server);
    const answer = api.DELETE("/api/v1/brokers/{broker}/credentials/{username}", { params: { path } });
    if ((await answer).response.status !== 404) await responseBody(answer);
  }

  async #api(server: string): Promise<Api> {
    const { token } = await this.saved.secrets(server);
    if (!token) throw new Error(`There is no token for ${server}. Add the server again.`);
    return open(server, token);
  }
}

function open(baseUrl: string, token: string): Api {
  return createApi({
    baseUrl,
    headers: { authorization: `Bearer ${token}` },
    fetch: (request) =>
      fetch(request, { signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS) }).catch((error: Error) => {
        const { message, code = "" } = (error.cause ?? error) as NodeJS.ErrnoException;
        const fix = /CERT|VERIFY/.test(code) ? ". Add its CA to this system's trusted ones" : "";
        throw new ApiError(0, `cannot reach ${baseUrl}: ${message || code}${fix}`);
      }),
  });
}
