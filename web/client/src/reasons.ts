/** Reason codes: their names in the specifications, and what to do about each. */

import type { Outcome, Version } from "./model";

export type ReasonPacket = "CONNACK" | "SUBACK" | "UNSUBACK" | "PUBACK" | "PUBREC" | "PUBCOMP" | "DISCONNECT";
type Reason = [name: string, advice?: string];

export const NO_SUBSCRIBERS = 0x10;

const BACK_OFF = "Back off and retry, waiting longer each time.";
const CHECK_LOGIN = "Stop, and check the username and password. Retrying will not help.";

const REASONS: Record<number, Reason> = {
  0x00: ["Success"],
  0x01: ["Granted QoS 1"],
  0x02: ["Granted QoS 2"],
  0x04: ["Disconnect with Will Message"],
  0x10: ["No matching subscribers", "The server accepted it, and nobody is subscribed. Check the topic."],
  0x11: ["No subscription existed"],
  0x80: ["Unspecified error", "The server does not say why. Look in its log."],
  0x81: ["Malformed Packet", "Check the topic or filter, and each property."],
  0x82: ["Protocol Error", "Something that was sent is not allowed there. Check the options."],
  0x83: [
    "Implementation specific error",
    "It is valid MQTT that this server does not accept. Look in its log.",
  ],
  0x84: ["Unsupported Protocol Version", "Try MQTT 3.1.1."],
  0x85: ["Client Identifier not valid", "Use 1 to 23 letters and digits, which every server accepts."],
  0x86: ["Bad User Name or Password", CHECK_LOGIN],
  0x87: ["Not authorized", "Check the credential and its access rules. Retrying will not help."],
  0x88: ["Server unavailable", BACK_OFF],
  0x89: ["Server busy", BACK_OFF],
  0x8a: ["Banned", "Ask the server's operator. Retrying will not help."],
  0x8b: ["Server shutting down", "Connect again in a moment."],
  0x8c: ["Bad authentication method", "The server wants another way of logging in."],
  0x8d: [
    "Keep Alive timeout",
    "The server heard nothing for too long. Raise Keep Alive, or check the network.",
  ],
  0x8e: ["Session taken over", "Another connection has this client id. Give each its own."],
  0x8f: ["Topic Filter invalid", "+ must fill a level, and # the last level."],
  0x90: ["Topic Name invalid", "Leave out +, # and control characters."],
  0x91: ["Packet Identifier in use", "Connect again with Clean Start."],
  0x92: [
    "Packet Identifier not found",
    "The server had already finished that exchange, or lost the session.",
  ],
  0x93: [
    "Receive Maximum exceeded",
    "Keep fewer publishes unacknowledged than the server's Receive Maximum.",
  ],
  0x94: ["Topic Alias invalid", "Use an alias from 1 to the server's Topic Alias Maximum."],
  0x95: ["Packet too large", "Stay within the server's Maximum Packet Size."],
  0x96: ["Message rate too high", "Publish more slowly."],
  0x97: ["Quota exceeded", "Free something or raise the limit. Retrying at once will not help."],
  0x98: ["Administrative action", "An operator has ended this connection."],
  0x99: ["Payload format invalid", "Send UTF-8, or do not mark the payload as such."],
  0x9a: ["Retain not supported", "Publish without Retain."],
  0x9b: ["QoS not supported", "Stay within the server's Maximum QoS."],
  0x9c: ["Use another server", "Connect to the server that it names, for now."],
  0x9d: ["Server moved", "Connect to the server that it names, from now on."],
  0x9e: ["Shared Subscriptions not supported", "Subscribe without $share."],
  0x9f: ["Connection rate exceeded", BACK_OFF],
  0xa0: ["Maximum connect time", "Connect again."],
  0xa1: ["Subscription Identifiers not supported", "Subscribe without an identifier."],
  0xa2: ["Wildcard Subscriptions not supported", "Subscribe without + and #."],
};

const V311_CONNACK: Record<number, Reason> = {
  0: ["Connection Accepted"],
  1: ["Unacceptable protocol version", "Try MQTT 5."],
  2: ["Identifier rejected", "Use 1 to 23 letters and digits, which every server accepts."],
  3: ["Server unavailable", `${BACK_OFF} On MQTT 5 the server can say why.`],
  4: ["Bad user name or password", CHECK_LOGIN],
  5: ["Not authorized", "Check the credential. On MQTT 5 the server can say why."],
};

export function outcomeOf(packet: ReasonPacket, version: Version, code = 0, reason?: string): Outcome {
  const isV311Connack = packet === "CONNACK" && version !== "5.0";
  const known = isV311Connack ? V311_CONNACK[code] : lookUpReason(packet, version, code);
  const [name, advice] = known ?? ["Unknown code"];
  // Before MQTT 5, these packets have no code.
  const hasCode = version === "5.0" || packet === "CONNACK" || packet === "SUBACK";
  return {
    ok: isV311Connack ? code === 0 : code < 0x80,
    packet,
    code: hasCode ? code : undefined,
    name,
    reason,
    advice,
  };
}

function lookUpReason(packet: ReasonPacket, version: Version, code: number): Reason | undefined {
  if (code === 0 && packet === "SUBACK") return ["Granted QoS 0"];
  if (code === 0 && packet === "DISCONNECT") return ["Normal disconnection"];
  if (code === 0 && version !== "5.0") return ["Acknowledged"];
  if (code === 0x80 && version !== "5.0")
    return ["Failure", "Check the access rules. On MQTT 5 the server can say why."];
  return REASONS[code];
}

export function failure(name: string, advice?: string): Outcome {
  return { ok: false, name, advice };
}

export function notSent(error: unknown): Outcome {
  return failure("Not sent", error instanceof Error ? error.message : String(error));
}

export function hexCode(code: number): string {
  return `0x${code.toString(16).toUpperCase().padStart(2, "0")}`;
}

/** Such as "SUBACK 0x87 Not authorized". */
export function formatOutcome({ packet, code, name }: Outcome): string {
  return [packet, code !== undefined && hexCode(code), name].filter(Boolean).join(" ");
}
