/** Converts between the model and `mqtt-packet`. Invalid input throws an error that is meant for the user. */

import { Buffer } from "buffer";
import type { IConnackPacket, IConnectPacket, IPublishPacket, ISubscribePacket } from "mqtt-packet";
import { bytes, exactDuration } from "./format";
import type { MessageDraft, SubscriptionRequest, Message, Pair, ConnectionSettings } from "./model";
import { isText, toBytes, toHex, toText } from "./payload";
import type { WithPairs } from "./wire";

/** Payloads are truncated to this size for display. */
export const KEPT_PAYLOAD_BYTES = 1 << 20;
const MAX_FIELD_BYTES = 65_535;

export function connectPacket(settings: ConnectionSettings): WithPairs<IConnectPacket> {
  const { will } = settings;
  if (!settings.clientId && !settings.cleanStart) throw new Error("To resume a session, give its client id.");
  return {
    cmd: "connect",
    protocolVersion: settings.version === "5.0" ? 5 : 4,
    clientId: checkLength("The client id", settings.clientId),
    clean: settings.cleanStart,
    keepalive: settings.keepAlive,
    username:
      settings.username || settings.password ? checkLength("The username", settings.username) : undefined,
    password: settings.password ? checkLength("The password", Buffer.from(settings.password)) : undefined,
    will: will && {
      topic: topicName(will.topic),
      payload: checkLength("A will's payload", Buffer.from(toBytes(will.payload, will.encoding))),
      qos: will.qos,
      retain: will.retain,
      properties: { ...messageProperties(will), willDelayInterval: will.delay },
    },
    properties: {
      sessionExpiryInterval: settings.sessionExpiry,
      receiveMaximum: settings.receiveMaximum,
      maximumPacketSize: settings.maximumPacketSize,
      topicAliasMaximum: settings.topicAliasMaximum,
      requestResponseInformation: settings.requestResponseInformation || undefined,
      requestProblemInformation: settings.requestProblemInformation ? undefined : false,
    },
    userProperties: filledPairs(settings.userProperties),
    willUserProperties: filledPairs(will?.userProperties),
  };
}

export function publishPacket(draft: MessageDraft): WithPairs<IPublishPacket> {
  return {
    cmd: "publish",
    topic: draft.topicAlias && !draft.topic ? "" : topicName(draft.topic),
    payload: Buffer.from(draft.bytes ?? toBytes(draft.payload, draft.encoding)),
    qos: draft.qos,
    retain: draft.retain,
    dup: false,
    properties: { ...messageProperties(draft), topicAlias: draft.topicAlias },
    userProperties: filledPairs(draft.userProperties),
  };
}

/** MQTT 3.1.1 has none of the options but QoS, so encoding leaves them out. */
export function subscribePacket(filter: SubscriptionRequest): WithPairs<ISubscribePacket> {
  const { qos, noLocal: nl, retainAsPublished: rap, retainHandling: rh } = filter;
  return {
    cmd: "subscribe",
    subscriptions: [{ topic: checkLength("The filter", filter.filter), qos, nl, rap, rh }],
    properties: { subscriptionIdentifier: filter.identifier },
    userProperties: filledPairs(filter.userProperties),
  };
}

export function toMessage(packet: WithPairs<IPublishPacket>, number: number): Message {
  const { payloadFormatIndicator, messageExpiryInterval, correlationData, ...rest } = packet.properties ?? {};
  const payload = packet.payload as Buffer;
  return {
    number,
    time: Date.now(),
    topic: packet.topic,
    // Copy the bytes, so that the message does not keep the whole read buffer alive.
    payload: new Uint8Array(payload.subarray(0, KEPT_PAYLOAD_BYTES)),
    correlationData: correlationData && new Uint8Array(correlationData),
    size: payload.length,
    qos: packet.qos,
    retain: packet.retain,
    duplicate: packet.dup,
    responseTopic: rest.responseTopic,
    userProperties: packet.userProperties ?? [],
    properties: definedPairs([
      ["Payload format", payloadFormatIndicator ? "UTF-8" : undefined],
      ["Content type", rest.contentType],
      ["Expires in", messageExpiryInterval === undefined ? undefined : exactDuration(messageExpiryInterval)],
      ["Response topic", rest.responseTopic],
      ["Correlation data", correlationData && toTextOrHex(correlationData)],
      ["Subscription identifiers", rest.subscriptionIdentifier?.toString()],
      ["Topic alias", rest.topicAlias?.toString()],
    ]),
  };
}

/** The limits in a CONNACK, with the specification's default for each property that is absent. */
export function limitsOf(
  { sessionPresent, properties = {}, userProperties = [] }: WithPairs<IConnackPacket>,
  settings: ConnectionSettings,
): Pair[] {
  const session: Pair = ["Session", sessionPresent ? "resumed" : "new"];
  if (settings.version !== "5.0") return [session];
  const has = (isAvailable = true) => (isAvailable ? "yes" : "no");
  const expiry = properties.sessionExpiryInterval ?? settings.sessionExpiry ?? 0;
  const keepAlive = properties.serverKeepAlive ?? settings.keepAlive;
  return definedPairs([
    session,
    ["Receive Maximum", String(properties.receiveMaximum ?? 65_535)],
    ["Maximum Packet Size", properties.maximumPacketSize ? bytes(properties.maximumPacketSize) : "no limit"],
    ["Maximum QoS", String(properties.maximumQoS ?? 2)],
    ["Topic Alias Maximum", String(properties.topicAliasMaximum ?? 0)],
    ["Session expiry", expiry === 0xffff_ffff ? "never" : exactDuration(expiry)],
    ["Keep Alive", keepAlive ? exactDuration(keepAlive) : "off"],
    ["Retain", has(properties.retainAvailable)],
    ["Wildcards", has(properties.wildcardSubscriptionAvailable)],
    ["Shared subscriptions", has(properties.sharedSubscriptionAvailable)],
    ["Subscription identifiers", has(properties.subscriptionIdentifiersAvailable)],
    ["Assigned client id", properties.assignedClientIdentifier],
    ["Response information", properties.responseInformation],
    ...userProperties,
  ]);
}

function messageProperties(draft: MessageDraft): IPublishPacket["properties"] {
  const correlation = toBytes(draft.correlationData ?? "", draft.correlationEncoding ?? "text");
  return {
    payloadFormatIndicator: draft.isUtf8 || undefined,
    messageExpiryInterval: draft.messageExpiry,
    contentType: draft.contentType ? checkLength("The content type", draft.contentType) : undefined,
    responseTopic: draft.responseTopic ? topicName(draft.responseTopic, "A response topic") : undefined,
    correlationData: correlation.length
      ? checkLength("Correlation data", Buffer.from(correlation))
      : undefined,
  };
}

function toTextOrHex(data: Uint8Array): string {
  return isText(data) ? toText(data) : toHex(data);
}

function topicName(topic: string, name = "A topic to publish on"): string {
  if (!topic) throw new Error("Give a topic.");
  if (/[+#]/.test(topic)) throw new Error(`${name} cannot hold + or #. Those are for subscribing.`);
  return checkLength("The topic", topic);
}

function checkLength<T extends string | Buffer>(name: string, value: T): T {
  if (Buffer.byteLength(value) > MAX_FIELD_BYTES) throw new Error(`${name} may have at most 65,535 bytes.`);
  return value;
}

function filledPairs(pairs: Pair[] = []): Pair[] {
  return pairs
    .filter(([name, value]) => name || value)
    .map(([name, value]) => [
      checkLength("A property's name", name),
      checkLength("A property's value", value),
    ]);
}

function definedPairs(pairs: [string, string | undefined][]): Pair[] {
  return pairs.filter((pair): pair is Pair => pair[1] !== undefined);
}
