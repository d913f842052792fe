/** The WeirMQ servers that the user has a token for. */

import { type Api, ApiError, type Schema, responseBody, createApi } from "@weirmq/client/api";
import { randomHex } from "@weirmq/client/model";
import type { ExtensionContext } from "vscode";
import { newProfile } from "./connections";
import type { Profile } from "./model";
import { UNTRUSTED, explain } from "./network/errors";
import { SavedList } from "./storage";

/** The most brokers or clients that one request lists. */
export const MAX_LISTED = 200;

/** `server` is the address of its portal, which is also its id. */
export interface Broker {
  server: string;
  broker: string;
}

export class Servers {
  readonly saved: SavedList<{ id: string }, { token: string }>;

  /** By server: a token that it has refused. Sending that on and on would get this address rate-limited. */
  readonly #refusedTokens = new Map<string, string>();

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
    this.#refusedTokens.delete(server);
    await this.saved.put({ id: server }, { token });
  }

  retryRefusedTokens(): void {
    this.#refusedTokens.clear();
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
    if ((await answer).response.status !== 404) return void (await responseBody(answer));
    // Either the credential is gone already, or the token does not reach its broker.
    const { response } = await api.GET("/api/v1/brokers/{broker}", {
      params: { path: { broker: path.broker } },
    });
    if (!response.ok) {
      throw new Error(
        `The credential was not revoked, so the connection is kept: the token for ${server} does not reach the broker ${path.broker}. Add the server with another token, or choose Delete.`,
      );
    }
  }

  async #api(server: string): Promise<Api> {
    const { token } = await this.saved.secrets(server);
    if (!token) throw new Error(`There is no token for ${server}. Add the server again.`);
    if (this.#refusedTokens.get(server) === token)
      throw new ApiError(
        401,
        "the token is wrong, has expired or has been revoked. Add the server again with a new one",
      );
    const api = open(server, token);
    api.use({
      onResponse: ({ response }) => {
        if (response.status === 401) this.#refusedTokens.set(server, token);
      },
    });
    return api;
  }
}

function open(baseUrl: string, token: string): Api {
  return createApi({
    baseUrl,
    headers: { authorization: `Bearer ${token}` },
    fetch: (request) =>
      fetch(request).catch((error: Error) => {
        const { name, advice } =
          explain((error.cause ?? error) as NodeJS.ErrnoException, new URL(baseUrl)) ?? {};
        // The advice on certificates is about a connection's settings, which a server does not have.
        const fix = name === UNTRUSTED ? "Add its CA to this system's trusted ones." : advice;
        throw new ApiError(
          0,
          [`cannot reach ${baseUrl}.`, name && `${name}.`, fix].filter(Boolean).join(" "),
        );
      }),
  });
}
