/** Hooks for the server's HTTP API. */

import {
  MutationCache,
  QueryCache,
  QueryClient,
  keepPreviousData,
  useMutation,
  useQuery,
} from "@tanstack/react-query";
import { ApiError, type Schema, responseBody, createApi } from "@weirmq/client/api";
import { useState } from "react";

export const api = createApi({ headers: { "X-WeirMQ-Portal": "1" } });
export const SIGN_IN_STATE_KEY = ["sign-in state"];
const PAGE_ITEMS = 50;

declare module "@tanstack/react-query" {
  interface Register {
    defaultError: ApiError;
  }
}

/** A sign-in can end at any time, and the page then asks for a new one. */
function handleUnauthorized(error: unknown): void {
  if (error instanceof ApiError && error.status === 401)
    void queries.invalidateQueries({ queryKey: SIGN_IN_STATE_KEY });
}

export const queries = new QueryClient({
  queryCache: new QueryCache({ onError: handleUnauthorized }),
  mutationCache: new MutationCache({ onError: handleUnauthorized }),
  // Send requests even when the browser is offline, because the server may be on this machine.
  defaultOptions: { queries: { retry: false, networkMode: "always" }, mutations: { networkMode: "always" } },
});

export type Call<T> = Parameters<typeof responseBody<T>>[0];

/** Fetches data, and refetches it every `refetchMs` while the page is visible. */
export function useApiQuery<T>(key: unknown[], call: () => Call<T>, refetchMs?: number) {
  return useQuery({ queryKey: key, queryFn: () => responseBody(call()), refetchInterval: refetchMs });
}

/** Sends a change, and then refetches everything that the page shows. */
export function useApiMutation<T, Input = void>(
  call: (input: Input) => Call<T>,
  done?: (answer: T, input: Input) => unknown,
) {
  const change = useMutation({
    mutationFn: (input: Input) => responseBody(call(input)),
    async onSuccess(answer, input) {
      await done?.(answer, input);
      void queries.invalidateQueries();
    },
  });
  /** The error message, if it is about this field. */
  const errorAt = (field: string) => (change.error?.field === field ? change.error.message : undefined);
  return { ...change, errorAt };
}

export interface Paging {
  number: number;
  previous?: () => void;
  next?: () => void;
}

/** Reads one page of a list at a time, so that its length does not matter. */
export function usePagedQuery<T extends { next?: string | null }>(
  key: unknown[],
  call: (paging: { cursor?: string; limit: number }) => Call<T>,
  refetchMs?: number,
) {
  const list = JSON.stringify(key);
  const [visited, setVisited] = useState({ list, cursors: [] as string[] });
  const cursors = visited.list === list ? visited.cursors : [];
  const read = useQuery({
    queryKey: [...key, cursors.at(-1)],
    queryFn: () => responseBody(call({ cursor: cursors.at(-1), limit: PAGE_ITEMS })),
    refetchInterval: refetchMs,
    placeholderData: keepPreviousData,
  });
  const after = read.isPlaceholderData ? undefined : read.data?.next;
  const paging: Paging = {
    number: cursors.length + 1,
    previous: cursors.length > 0 ? () => setVisited({ list, cursors: cursors.slice(0, -1) }) : undefined,
    next: after ? () => setVisited({ list, cursors: [...cursors, after] }) : undefined,
  };
  return { read, paging };
}

export function useSignInState() {
  return useApiQuery(SIGN_IN_STATE_KEY, () => api.GET("/api/v1/sign-in"));
}

export function usePlans(): Schema["Plan"][] {
  return (
    useApiQuery(["plans"], () => api.GET("/api/v1/plans", { params: { query: { limit: 1000 } } })).data
      ?.items ?? []
  );
}
