/** Converts payloads to and from text, hex and JSON. */

import type { Encoding } from "./model";

const strict = new TextDecoder("utf-8", { fatal: true, ignoreBOM: true });
const lenient = new TextDecoder("utf-8", { ignoreBOM: true });
const BYTES_PER_LINE = 16;

export function toText(bytes: Uint8Array): string {
  return lenient.decode(bytes);
}

/** Whether it is UTF-8 without control characters, apart from tabs and line ends. */
export function isText(bytes: Uint8Array): boolean {
  try {
    return !/[^\P{Cc}\t\r\n]/u.test(strict.decode(bytes));
  } catch {
    return false;
  }
}

export function toHex(bytes: Uint8Array): string {
  return Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join(" ");
}

export function hexDump(bytes: Uint8Array): string {
  const lines = [];
  for (let start = 0; start < bytes.length; start += BYTES_PER_LINE) {
    const row = bytes.subarray(start, start + BYTES_PER_LINE);
    const letters = String.fromCharCode(...row.map((byte) => (byte >= 32 && byte < 127 ? byte : 46)));
    lines.push(`${start.toString(16).padStart(6, "0")}  ${toHex(row).padEnd(BYTES_PER_LINE * 3)} ${letters}`);
  }
  return lines.join("\n");
}

/** Indents JSON by its tokens, as parsing it would round large numbers and reorder keys. */
export function prettyJson(text: string): string | undefined {
  try {
    JSON.parse(text);
  } catch {
    return undefined;
  }
  let depth = 0;
  const newLine = (change: number) => {
    depth += change;
    return "\n" + "  ".repeat(Math.min(depth, 40));
  };
  return text.replace(/"[^"\\]*(?:\\.[^"\\]*)*"|\[\s*]|{\s*}|[[\]{},:]|\s+/g, (token) => {
    if (token === "[" || token === "{") return token + newLine(1);
    if (token === "]" || token === "}") return newLine(-1) + token;
    if (token === ",") return token + newLine(0);
    if (token === ":") return ": ";
    return token.startsWith('"') ? token : token.replace(/\s/g, "");
  });
}

/** A one-line summary of a payload. */
export function preview(bytes: Uint8Array): string {
  const start = bytes.subarray(0, 200);
  // The cut may have split the last character.
  const text = toText(start).replace(/\uFFFD$/, start.length < bytes.length ? "" : "\uFFFD");
  return /\uFFFD|[^\P{Cc}\t\r\n]/u.test(text) ? toHex(start.subarray(0, 64)) : text.replace(/\s+/g, " ");
}

export function toBytes(typed: string, encoding: Encoding): Uint8Array {
  if (encoding === "text") return new TextEncoder().encode(typed);
  const digits = typed.replace(/0x|[\s,:]/gi, "");
  if (/[^0-9a-f]/i.test(digits) || digits.length % 2 === 1) {
    throw new Error("Write hex as pairs of digits, such as 48 69 0a.");
  }
  return Uint8Array.from(digits.match(/../g) ?? [], (pair) => parseInt(pair, 16));
}

/** Escapes control, zero-width and bidirectional override characters. */
export function visible(text: string): string {
  return text.replace(
    /[^\P{Cc}\t\r\n]|[\u061C\u200B\u200E\u200F\u202A-\u202E\u2066-\u2069\uFEFF]/gu,
    (character) => `\\u{${character.charCodeAt(0).toString(16)}}`,
  );
}
