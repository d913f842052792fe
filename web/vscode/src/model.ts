/** What is saved, and what passes between the extension host and its panels. */

import type { Schema } from "@weirmq/client/api";
import type { Action, Filter, Settings, Update } from "@weirmq/client/model";
import type { Composition } from "@weirmq/client/views/Publisher";

/** Paths are on the machine where the extension runs. An empty one is not used. */
export interface Tls {
  caFile: string;
  certFile: string;
  keyFile: string;
  /** A secret. */
  passphrase: string;
  /** What the certificate must name, if not the address's host. */
  serverName: string;
  isUnchecked: boolean;
}

export const USUAL_TLS: Tls = {
  caFile: "",
  certFile: "",
  keyFile: "",
  passphrase: "",
  serverName: "",
  isUnchecked: false,
};

export interface Profile {
  id: string;
  settings: Settings;
  tls: Tls;
  subscriptions: Filter[];
  /** The WeirMQ credential that was made for it. */
  credential?: { server: string; broker: string; username: string };
}

export type FileField = "caFile" | "certFile" | "keyFile";

export type ToPage =
  /** The page answers with `seen`, and gets no other until then. */
  | { is: "state"; profile?: Profile; update?: Update }
  | { is: "edit"; profile: Profile }
  | { is: "saved" }
  | { is: "file"; field: FileField; path: string }
  | { is: "compose"; composition: Composition }
  | { is: "topic"; topic: string }
  | { is: "client"; broker: string; id: string; client?: Schema["Client"]; trouble?: string };

export type FromPage =
  | { is: "ready" | "seen" | "connect" | "edit" | "cancel" }
  | { is: "act"; action: Action }
  | { is: "save"; profile: Profile; connects: boolean }
  | { is: "browse"; field: FileField }
  | { is: "compose"; composition: Composition }
  | { is: "fill"; from: "selection" | "file" };
