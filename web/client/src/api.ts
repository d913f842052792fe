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

/** The status of a change that was refused because what it was about has changed meanwhile. */
export const CHANGED_ELSEWHERE = 412;
/** How long a response may take to begin. A stream may then go on. */
const TIMEOUT_SECONDS = { read: 10, change: 30 };

/** The parameters that make a change apply only to the version that the user has seen. */
export function ifMatch({ etag }: { etag: string }) {
  return { header: { "If-Match": etag } };
}

/** The parameters that make a `PUT` fail if its name is taken. */
export const ONLY_IF_NEW = { header: { "If-None-Match": "*" } };

export function createApi({ fetch: send = (request) => fetch(request), ...options }: ClientOptions): Api {
  const api = createClient<paths>({ ...options, fetch: (request) => sendWithTimeout(send, request) });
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

async function sendWithTimeout(
  send: (request: Request) => Promise<Response>,
  request: Request,
): Promise<Response> {
  const isRead = request.method === "GET";
  const seconds = isRead ? TIMEOUT_SECONDS.read : TIMEOUT_SECONDS.change;
  const late = new AbortController();
  const timer = setTimeout(() => late.abort(), seconds * 1000);
  try {
    return await send(new Request(request, { signal: AbortSignal.any([request.signal, late.signal]) }));
  } catch (error) {
    if (!late.signal.aborted) throw error;
    const doubt = isRead ? "" : ". The change may still have been made, so check before you try again";
    throw new ApiError(0, `the server has not answered in ${seconds} s${doubt}`);
  } finally {
    clearTimeout(timer);
  }
}

/** The body of a successful response. Any other response throws an {@link ApiError}. */
export async function responseBody<T>(
  call: Promise<{ data?: T; error?: unknown; response: Response }>,
): Promise<T> {
  const { data, error, response } = await call.catch((cause: unknown) => {
    throw cause instanceof ApiError
      ? cause
      : new ApiError(0, "the server's answer was cut short, or is not WeirMQ's");
  });
  if (response.ok) return data as T;
  const { detail, field } = (error ?? {}) as Partial<Schema["Problem"]>;
  const message = detail?.startsWith(`${field}: `) ? detail.slice(`${field}: `.length) : detail;
  throw new ApiError(
    response.status,
    message ?? `the server answered ${response.status}`,
    field ?? undefined,
  );
}
