/**
 * Encodes and decodes packets with `mqtt-packet`, apart from their user properties. It keeps those in
 * an object, which loses their order and a repeated name's empty value.
 */

import { Buffer } from "buffer";
import { type Packet, generate, parser } from "mqtt-packet";
import type { Pair, Version } from "./model";

export type WithPairs<T> = T & { userProperties?: Pair[]; willUserProperties?: Pair[] };

const USER_PROPERTY = 0x26;
/** The protocol's name and level, the flags and the keep alive. */
const CONNECT_HEADER_BYTES = 10;

function optionsFor(version: Version) {
  return { protocolVersion: version === "5.0" ? 5 : 4 };
}

export function encode(packet: WithPairs<Packet>, version: Version): Buffer {
  const bytes = generate(packet, optionsFor(version));
  const { userProperties = [], willUserProperties = [] } = packet;
  if (version !== "5.0" || userProperties.length + willUserProperties.length === 0) return bytes;
  let body = bytes.subarray(readLength(bytes, 1).end);
  if (packet.cmd === "connect") {
    const properties = readLength(body, CONNECT_HEADER_BYTES);
    const clientIdAt = properties.end + properties.length;
    if (packet.will)
      body = addPairs(body, clientIdAt + 2 + body.readUInt16BE(clientIdAt), willUserProperties);
    body = addPairs(body, CONNECT_HEADER_BYTES, userProperties);
  } else if (packet.cmd === "publish") {
    body = addPairs(body, 2 + body.readUInt16BE(0) + (packet.qos > 0 ? 2 : 0), userProperties);
  } else {
    body = addPairs(body, 2, userProperties);
  }
  return Buffer.concat([bytes.subarray(0, 1), writeLength(body.length), body]);
}

/** Returns a function that takes the bytes of a stream. */
export function decoder(
  version: Version,
  onPacket: (packet: WithPairs<Packet>) => void,
  onError: () => void,
): (bytes: Uint8Array) => void {
  const reader = parser(optionsFor(version));
  // The parser reads each user property with this private method.
  const internals = reader as unknown as { _parseStringPair(): { name: string; value: string } };
  const parsePair = internals._parseStringPair.bind(reader);
  const pairs: Pair[] = [];
  internals._parseStringPair = () => {
    const pair = parsePair();
    pairs.push([pair.name, pair.value]);
    return pair;
  };
  reader.on("packet", (packet) => onPacket(Object.assign(packet, { userProperties: pairs.splice(0) })));
  reader.on("error", onError);
  return (bytes) => {
    try {
      reader.parse(Buffer.from(bytes.buffer, bytes.byteOffset, bytes.byteLength));
    } catch {
      onError();
    }
  };
}

/** Appends to the properties whose length is at `offset`. */
function addPairs(body: Buffer, offset: number, pairs: Pair[]): Buffer {
  const { length, end } = readLength(body, offset);
  const added = pairs.flatMap((pair) => [Buffer.of(USER_PROPERTY), ...pair.flatMap(writeString)]);
  const properties = Buffer.concat([body.subarray(end, end + length), ...added]);
  const rest = body.subarray(end + length);
  return Buffer.concat([body.subarray(0, offset), writeLength(properties.length), properties, rest]);
}

function writeString(text: string): Buffer[] {
  const bytes = Buffer.from(text);
  return [Buffer.of(bytes.length >> 8, bytes.length & 0xff), bytes];
}

/** Reads a Variable Byte Integer. */
function readLength(bytes: Buffer, offset: number): { length: number; end: number } {
  const byte = bytes.readUInt8(offset);
  if (byte < 0x80) return { length: byte, end: offset + 1 };
  const rest = readLength(bytes, offset + 1);
  return { length: (byte & 0x7f) + rest.length * 0x80, end: rest.end };
}

function writeLength(length: number): Buffer {
  if (length < 0x80) return Buffer.of(length);
  return Buffer.concat([Buffer.of((length & 0x7f) | 0x80), writeLength(length >> 7)]);
}
