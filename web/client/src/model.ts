/**
 * What passes between the views and the connections. All of it is plain data, because in an editor
 * the two run in different processes.
 */

export type QoS = 0 | 1 | 2;
export type Version = "5.0" | "3.1.1";
export type Pair = [name: string, value: string];
export type Encoding = "text" | "hex";

/** The fields of a CONNECT. An MQTT 3.1.1 CONNECT omits those that only MQTT 5 has. */
export interface ConnectionSettings {
  name: string;
  url: string;
  version: Version;
  clientId: string;
  username: string;
  password: string;
  /** The user has chosen to give no login, where one would otherwise be supplied. */
  isAnonymous?: boolean;
  cleanStart: boolean;
  keepAlive: number;
  sessionExpiry?: number;
  receiveMaximum?: number;
  maximumPacketSize?: number;
  topicAliasMaximum?: number;
  requestResponseInformation: boolean;
  requestProblemInformation: boolean;
  userProperties: Pair[];
  will?: MessageDraft & { delay?: number };
}

export type Login = Pick<ConnectionSettings, "username" | "password">;

/** A message to publish. */
export interface MessageDraft {
  topic: string;
  payload: string;
  /** The contents of a file, sent instead of `payload`. */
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

export interface SubscriptionRequest {
  filter: string;
  qos: QoS;
  noLocal?: boolean;
  retainAsPublished?: boolean;
  retainHandling?: 0 | 1 | 2;
  identifier?: number;
  userProperties?: Pair[];
  /** A request has made it, and not the user. */
  isForResponse?: boolean;
}

/** A message that has arrived. */
export interface Message {
  /** Counts up within its connection. */
  number: number;
  time: number;
  topic: string;
  /** Truncated if it is large. `size` is the full length. */
  payload: Uint8Array;
  size: number;
  qos: QoS;
  retain: boolean;
  duplicate: boolean;
  /** Labels and values, for display. */
  properties: Pair[];
  userProperties: Pair[];
  responseTopic?: string;
  correlationData?: Uint8Array;
}

export interface Topic {
  count: number;
  last: Message;
  previous?: Message;
}

/** The result of an action: usually the server's reason code. */
export interface Outcome {
  ok: boolean;
  /** The server has not answered this packet, so it may or may not have taken effect. */
  isUnanswered?: boolean;
  packet?: string;
  code?: number;
  name: string;
  /** The server's reason string. */
  reason?: string;
  /** What to do next. */
  advice?: string;
}

export interface Subscription extends SubscriptionRequest {
  /** The user wants it; a request needs it; or the user has removed it and the server has yet to confirm that. */
  purpose: "wanted" | "response" | "removed";
  /** The SUBACK. A grant is from the present connection. */
  outcome?: Outcome;
}

export interface BurstProgress {
  count: number;
  qos: QoS;
  sent: number;
  /** Acknowledged, or at QoS 0 known to have been read by the server. */
  taken: number;
  /** Of those taken, the ones for which the server knew no subscriber. */
  unheard: number;
  refused: number;
  /** The connection ended before their answer. */
  unanswered: number;
  lastFailure?: Outcome;
  /** Until the latest answer. */
  seconds: number;
  isSending: boolean;
  /** The server has been slow to take messages. */
  isHeldBack: boolean;
}

export interface RequestStatus {
  responseTopic: string;
  response?: Message;
  milliseconds?: number;
  failure?: Outcome;
}

export interface ConnectionStatus {
  /** Those of its present or last connection, without a login that was supplied for it. */
  settings: ConnectionSettings;
  phase: "connecting" | "connected" | "closed";
  /** The Assigned Client Identifier if the server sent one, or else the id in the settings. */
  clientId: string;
  connack?: Outcome;
  limits: Pair[];
  /** Why the connection closed. Unset if the CONNACK refused it. */
  closeReason?: Outcome;
  subscriptions: Subscription[];
  /** It has resumed a session that was begun elsewhere, and so may have subscriptions that are not listed. */
  hasUnknownSession: boolean;
  unsubscribed?: { filter: string; outcome: Outcome };
  published?: { topic: string; time: number; outcome?: Outcome };
  burst?: BurstProgress;
  request?: RequestStatus;
  received: number;
  sent: number;
  /** In milliseconds; `null` holds every acknowledgement back. */
  ackDelay: number | null;
  unacknowledged: number;
  /** Set once there are more topics than the tree keeps. */
  hasMoreTopics: boolean;
}

export type Action =
  /** `login` replaces that of the settings. `subscriptions` replace those that are wanted. */
  | { type: "connect"; settings: ConnectionSettings; login?: Login; subscriptions?: SubscriptionRequest[] }
  /** Lists a connection without connecting it. `removed` are subscriptions that its session may still have. */
  | {
      type: "restore";
      settings: ConnectionSettings;
      subscriptions: SubscriptionRequest[];
      removed: SubscriptionRequest[];
    }
  | { type: "disconnect"; how: "normally" | "with will" | "abruptly" }
  | { type: "remove" }
  | { type: "subscribe"; filter: SubscriptionRequest }
  | { type: "unsubscribe"; filter: string }
  | { type: "publish" | "request"; draft: MessageDraft }
  | { type: "burst"; draft: MessageDraft; count: number; rate?: number }
  | { type: "stop burst" }
  | { type: "delay acks"; milliseconds: number | null }
  | { type: "clear" };

/** The changes to one connection. Without `status`, the connection has been removed. */
export interface ConnectionUpdate {
  id: string;
  status?: ConnectionStatus;
  /** The receiver must discard its earlier messages and topics. */
  isReset?: boolean;
  messages?: Message[];
  topics?: Topic[];
}

/** Hex digits from a source that also works on a page without HTTPS. */
export function randomHex(bytes: number): string {
  const random = crypto.getRandomValues(new Uint8Array(bytes));
  return Array.from(random, (byte) => byte.toString(16).padStart(2, "0")).join("");
}

/** Whether the session is meant to outlast the connection. */
export function asksForPersistence(settings: ConnectionSettings): boolean {
  return settings.version === "5.0" ? !!settings.sessionExpiry : !settings.cleanStart;
}

export function newSettings(overrides: Partial<ConnectionSettings>): ConnectionSettings {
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
    ...overrides,
  };
}

export const EMPTY_DRAFT: MessageDraft = { topic: "", payload: "", encoding: "text", qos: 1, retain: false };
