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
import { useEffect, useRef } from "react";
import { PAGE_PARAMETER, setUrlParameters, useUrlParameters } from "./urlState";

export const api = createApi({ headers: { "X-WeirMQ-Portal": "1" } });
export const SIGN_IN_STATE_KEY = ["sign-in state"];
const PAGE_ITEMS = 50;
/** How often a view reads its data again, unless it says otherwise. */
const REFETCH_MS = 5000;

declare module "@tanstack/react-query" {
  interface Register {
    defaultError: ApiError;
  }
}

// All windows share one cookie, so the server must check that it is still for the account that this one shows.
api.use({
  onRequest({ request }) {
    const account = queries.getQueryData<Schema["Entrance"]>(SIGN_IN_STATE_KEY)?.account;
    if (account) request.headers.set("X-WeirMQ-Account", account.name);
  },
});

/** A sign-in can end or be replaced at any time. */
function handleUnauthorized(error: unknown): void {
  if (error instanceof ApiError && error.status === 401)
    void queries.invalidateQueries({ queryKey: SIGN_IN_STATE_KEY });
}

export const queries: QueryClient = new QueryClient({
  queryCache: new QueryCache({ onError: handleUnauthorized }),
  mutationCache: new MutationCache({ onError: handleUnauthorized }),
  defaultOptions: {
    // Send requests even when the browser is offline, because the server may be on this machine.
    queries: { retry: false, networkMode: "always", refetchInterval: REFETCH_MS },
    mutations: { networkMode: "always" },
  },
});

export type Call<T> = Parameters<typeof responseBody<T>>[0];

/** Fetches data, and refetches it every `refetchMs` while the page is visible. */
export function useApiQuery<T>(key: unknown[], call: () => Call<T>, refetchMs = REFETCH_MS) {
  return useQuery({ queryKey: key, queryFn: () => responseBody(call()), refetchInterval: refetchMs });
}

/** Sends a change, one at a time, and then refetches everything that the page shows. */
export function useApiMutation<T, Input = void>(
  call: (input: Input) => Call<T>,
  done?: (answer: T, input: Input) => unknown,
) {
  // `isPending` is set only at the next render, which a second click or key press can come before.
  const isBusy = useRef(false);
  const change = useMutation({
    mutationFn: (input: Input) => responseBody(call(input)),
    onSuccess: (answer, input) => done?.(answer, input),
    onSettled() {
      isBusy.current = false;
      void queries.invalidateQueries();
    },
  });
  const mutate = (input: Input) => {
    if (isBusy.current) return;
    isBusy.current = true;
    change.mutate(input);
  };
  /** The error message, if it is about this field. */
  const errorAt = (field: string) => (change.error?.field === field ? change.error.message : undefined);
  return { ...change, mutate, errorAt };
}

export interface Paging {
  number: number;
  previous?: () => void;
  next?: () => void;
}

/** Reads one page of a list at a time, so that its length does not matter. The page is in the URL. */
export function usePagedQuery<T extends { items: unknown[]; next?: string | null }>(
  key: unknown[],
  call: (paging: { cursor?: string; limit: number }) => Call<T>,
  refetchMs = REFETCH_MS,
) {
  const cursors = useUrlParameters().get(PAGE_PARAMETER)?.split(".") ?? [];
  const read = useQuery({
    queryKey: [...key, cursors.at(-1)],
    queryFn: () => responseBody(call({ cursor: cursors.at(-1), limit: PAGE_ITEMS })),
    refetchInterval: refetchMs,
    placeholderData: keepPreviousData,
  });
  const page = read.isPlaceholderData ? undefined : read.data;
  const earlier = cursors.slice(0, -1).join(".");
  const isEmptied = page?.items.length === 0 && !read.isFetching;
  const isGone = cursors.length > 0 && (isEmptied || read.error?.field === "cursor");
  useEffect(() => {
    if (isGone) setUrlParameters({ [PAGE_PARAMETER]: earlier }, { replace: true });
  }, [isGone, earlier]);
  const after = page?.next;
  const paging: Paging = {
    number: cursors.length + 1,
    previous: cursors.length > 0 ? () => setUrlParameters({ [PAGE_PARAMETER]: earlier }) : undefined,
    next: after ? () => setUrlParameters({ [PAGE_PARAMETER]: [...cursors, after].join(".") }) : undefined,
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
