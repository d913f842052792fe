/** Reading from the server and changing things on it. */

import {
  MutationCache,
  QueryCache,
  QueryClient,
  keepPreviousData,
  useMutation,
  useQuery,
} from "@tanstack/react-query";
import { ApiError, type Schema, body, createApi } from "@weirmq/client/api";
import { useState } from "react";

export const api = createApi({ headers: { "X-WeirMQ-Portal": "1" } });
export const ENTRANCE = ["entrance"];
const PAGE_ITEMS = 50;

declare module "@tanstack/react-query" {
  interface Register {
    defaultError: ApiError;
  }
}

/** A sign-in can end at any time, and the page then asks for a new one. */
function noticeSignOut(error: unknown): void {
  if (error instanceof ApiError && error.status === 401)
    void queries.invalidateQueries({ queryKey: ENTRANCE });
}

export const queries = new QueryClient({
  queryCache: new QueryCache({ onError: noticeSignOut }),
  mutationCache: new MutationCache({ onError: noticeSignOut }),
  // The server may well be on this machine, so being offline says nothing.
  defaultOptions: { queries: { retry: false, networkMode: "always" }, mutations: { networkMode: "always" } },
});

export type Call<T> = Parameters<typeof body<T>>[0];

/** Reads something, and again every so many milliseconds while the page is in view. */
export function useRead<T>(key: unknown[], call: () => Call<T>, everyMs?: number) {
  return useQuery({ queryKey: key, queryFn: () => body(call()), refetchInterval: everyMs });
}

/** Makes a change, and then reads again whatever the page shows. */
export function useChange<T, Input = void>(
  call: (input: Input) => Call<T>,
  done?: (answer: T, input: Input) => unknown,
) {
  const change = useMutation({
    mutationFn: (input: Input) => body(call(input)),
    async onSuccess(answer, input) {
      await done?.(answer, input);
      void queries.invalidateQueries();
    },
  });
  /** The error's words, if it is about this field. */
  const errorAt = (field: string) => (change.error?.field === field ? change.error.message : undefined);
  return { ...change, errorAt };
}

export interface Paging {
  number: number;
  previous?: () => void;
  next?: () => void;
}

/** Reads one page of a list at a time, so that its length does not matter. */
export function usePages<T extends { next?: string | null }>(
  key: unknown[],
  call: (paging: { cursor?: string; limit: number }) => Call<T>,
  everyMs?: number,
) {
  const list = JSON.stringify(key);
  const [trail, setTrail] = useState({ list, cursors: [] as string[] });
  const cursors = trail.list === list ? trail.cursors : [];
  const read = useQuery({
    queryKey: [...key, cursors.at(-1)],
    queryFn: () => body(call({ cursor: cursors.at(-1), limit: PAGE_ITEMS })),
    refetchInterval: everyMs,
    placeholderData: keepPreviousData,
  });
  const after = read.isPlaceholderData ? undefined : read.data?.next;
  const paging: Paging = {
    number: cursors.length + 1,
    previous: cursors.length > 0 ? () => setTrail({ list, cursors: cursors.slice(0, -1) }) : undefined,
    next: after ? () => setTrail({ list, cursors: [...cursors, after] }) : undefined,
  };
  return { read, paging };
}

export function useEntrance() {
  return useRead(ENTRANCE, () => api.GET("/api/v1/sign-in"));
}

export function usePlans(): Schema["Plan"][] {
  return (
    useRead(["plans"], () => api.GET("/api/v1/plans", { params: { query: { limit: 1000 } } })).data?.items ??
    []
  );
}
