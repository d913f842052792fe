/**
 * What passes between the views and the connections. All of it is plain data, because in an editor
 * the two run in different processes.
 */

export type QoS = 0 | 1 | 2;
export type Version = "5.0" | "3.1.1";
export type Pair = [name: string, value: string];
export type Encoding = "text" | "hex";

/** What goes into a CONNECT. Those that MQTT 3.1.1 lacks are left out of one. */
export interface Settings {
  name: string;
  url: string;
  version: Version;
  clientId: string;
  username: string;
  password: string;
  cleanStart: boolean;
  keepAlive: number;
  sessionExpiry?: number;
  receiveMaximum?: number;
  maximumPacketSize?: number;
  topicAliasMaximum?: number;
  requestResponseInformation: boolean;
  requestProblemInformation: boolean;
  userProperties: Pair[];
  will?: Draft & { delay?: number };
}

/** A message to publish. */
export interface Draft {
  topic: string;
  payload: string;
  /** A file's, which stand in for `payload`. */
  bytes?: Uint8Array;
  encoding: Encoding;
  qos: QoS;
  retain: boolean;
  isUtf8?: boolean;
  messageExpiry?: number;
  contentType?: string;
  responseTopic?: string;
  correlationData?: string;
  correlationEncoding?: Encoding;
  topicAlias?: number;
  userProperties?: Pair[];
}

export interface Filter {
  filter: string;
  qos: QoS;
  noLocal?: boolean;
  retainAsPublished?: boolean;
  retainHandling?: 0 | 1 | 2;
  identifier?: number;
  userProperties?: Pair[];
}

/** A message that has arrived. */
export interface Message {
  /** Counts up within its connection. */
  number: number;
  time: number;
  topic: string;
  /** Only the start of a large one. */
  payload: Uint8Array;
  size: number;
  qos: QoS;
  retain: boolean;
  duplicate: boolean;
  /** By the names that people know them by. */
  properties: Pair[];
  userProperties: Pair[];
  responseTopic?: string;
  correlationData?: Uint8Array;
}

export interface Topic {
  count: number;
  last: Message;
}

/** What came of an action: mostly the server's reason code. */
export interface Outcome {
  ok: boolean;
  packet?: string;
  code?: number;
  name: string;
  /** The server's own words. */
  reason?: string;
  /** What to do next. */
  advice?: string;
}

export interface Subscription extends Filter {
  outcome?: Outcome;
}

export interface BurstProgress {
  count: number;
  sent: number;
  /** Acknowledged, refused, or written at QoS 0. */
  finished: number;
  refused: number;
  lastRefusal?: Outcome;
  seconds: number;
  isRunning: boolean;
}

export interface Exchange {
  responseTopic: string;
  response?: Message;
  milliseconds?: number;
  failure?: Outcome;
}

export interface Status {
  settings: Settings;
  phase: "connecting" | "connected" | "closed";
  /** The one that the server has assigned, if it has. */
  clientId: string;
  connack?: Outcome;
  limits: Pair[];
  /** Why it is closed, unless the CONNACK says. */
  ending?: Outcome;
  subscriptions: Subscription[];
  unsubscribed?: { filter: string; outcome: Outcome };
  published?: { topic: string; time: number; outcome?: Outcome };
  burst?: BurstProgress;
  request?: Exchange;
  received: number;
  sent: number;
  /** In milliseconds; `null` holds every acknowledgement back. */
  ackDelay: number | null;
  unacknowledged: number;
  /** Set once there are more topics than the tree keeps. */
  hasMoreTopics: boolean;
}

export type Action =
  | { do: "connect"; settings: Settings; subscriptions?: Filter[] }
  | { do: "disconnect"; how: "normally" | "with will" | "abruptly" }
  | { do: "remove" }
  | { do: "subscribe"; filter: Filter }
  | { do: "unsubscribe"; filter: string }
  | { do: "publish" | "request"; draft: Draft }
  | { do: "burst"; draft: Draft; count: number; rate?: number }
  | { do: "stop burst" }
  | { do: "delay acks"; milliseconds: number | null }
  | { do: "clear" };

/** What has changed of one connection. Without `status`, it has been removed. */
export interface Update {
  id: string;
  status?: Status;
  /** Earlier messages and topics are to be forgotten. */
  isFresh?: boolean;
  messages?: Message[];
  topics?: Topic[];
}

/** Hex digits from a source that also works on a page without HTTPS. */
export function randomHex(bytes: number): string {
  const random = crypto.getRandomValues(new Uint8Array(bytes));
  return Array.from(random, (byte) => byte.toString(16).padStart(2, "0")).join("");
}

export function newSettings(given: Partial<Settings>): Settings {
  return {
    name: "",
    url: "",
    version: "5.0",
    clientId: `weirmq-${randomHex(4)}`,
    username: "",
    password: "",
    cleanStart: true,
    keepAlive: 60,
    requestResponseInformation: false,
    requestProblemInformation: true,
    userProperties: [],
    ...given,
  };
}

export const EMPTY_DRAFT: Draft = { topic: "", payload: "", encoding: "text", qos: 1, retain: false };
