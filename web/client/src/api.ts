/** WeirMQ's HTTP API, with types that are generated from its OpenAPI description. */

import createClient, { type Client, type ClientOptions } from "openapi-fetch";
import type { components, paths } from "../generated/schema";

export type Schema = components["schemas"];
export type Api = Client<paths>;

export class ApiError extends Error {
  /** 0 if there was no response. */
  readonly status: number;
  /** The part of the request that is at fault. */
  readonly field?: string;

  constructor(status: number, message: string, field?: string) {
    super(message.charAt(0).toUpperCase() + message.slice(1) + (/[.?]$/.test(message) ? "" : "."));
    this.status = status;
    this.field = field;
  }
}

export function createApi(options: ClientOptions): Api {
  const api = createClient<paths>(options);
  api.use({
    onRequest({ params }) {
      // URLs treat these as relative path segments, even when they are percent-encoded.
      if (Object.values(params.path ?? {}).some((value) => value === "." || value === "..")) {
        throw new ApiError(
          400,
          "a name that is only dots cannot be reached from here; use the weirmq command",
        );
      }
    },
    onError: ({ error }) =>
      error instanceof ApiError ? error : new ApiError(0, "the server cannot be reached"),
  });
  return api;
}

/** The body of a successful response. Any other response throws an {@link ApiError}. */
export async function responseBody<T>(
  call: Promise<{ data?: T; error?: unknown; response: Response }>,
): Promise<T> {
  const { data, error, response } = await call;
  if (response.ok) return data as T;
  const { detail, field } = (error ?? {}) as Partial<Schema["Problem"]>;
  const message = detail?.startsWith(`${field}: `) ? detail.slice(`${field}: `.length) : detail;
  throw new ApiError(
    response.status,
    message ?? `the server answered ${response.status}`,
    field ?? undefined,
  );
}
