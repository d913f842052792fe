/** What is saved, and what passes between the extension host and its panels. */

import type { Schema } from "@weirmq/client/api";
import type { Action, SubscriptionRequest, ConnectionSettings, ConnectionUpdate } from "@weirmq/client/model";
import type { PublishForm } from "@weirmq/client/views/Publisher";

/** Paths are on the machine where the extension runs. An empty one is not used. */
export interface Tls {
  caFile: string;
  certFile: string;
  keyFile: string;
  /** A secret. */
  passphrase: string;
  /** The name to verify the certificate against, if it differs from the address's host. */
  serverName: string;
  isUnchecked: boolean;
}

export const DEFAULT_TLS: Tls = {
  caFile: "",
  certFile: "",
  keyFile: "",
  passphrase: "",
  serverName: "",
  isUnchecked: false,
};

export interface Profile {
  id: string;
  settings: ConnectionSettings;
  tls: Tls;
  subscriptions: SubscriptionRequest[];
  /** Changes each time that its settings are saved, in any window. */
  revision?: string;
  /** The WeirMQ credential that was made for it. */
  credential?: { server: string; broker: string; username: string };
}

export type FileField = "caFile" | "certFile" | "keyFile";

export type HostMessage =
  /** The page acknowledges it with `seen`. The host sends no further state until then. */
  | { type: "state"; profile?: Profile; update?: ConnectionUpdate; isOutdated: boolean }
  | { type: "edit"; profile: Profile; notice?: string }
  | { type: "saved" }
  | { type: "file"; field: FileField; path: string }
  | { type: "compose"; form: PublishForm }
  | { type: "topic"; topic: string }
  | { type: "client"; broker: string; id: string; client?: Schema["Client"]; error?: string };

export type PageMessage =
  | { type: "ready" | "seen" | "connect" | "edit" | "cancel" }
  | { type: "act"; action: Action }
  | { type: "save"; profile: Profile; connects: boolean }
  | { type: "browse"; field: FileField }
  | { type: "compose"; form: PublishForm }
  | { type: "fill"; from: "selection" | "file" };
