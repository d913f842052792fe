/** Finds the numbers in a payload, for plotting. */

import { toText } from "./payload";

const MAX_FIELDS = 200;
const MAX_DEPTH = 8;
/** The name of the number that is the whole payload. */
export const WHOLE_PAYLOAD = "the payload";

/** By their paths in JSON, such as `air.celsius` or `cells[2]`. True is 1, and a number in quotes counts too. */
export function numbersIn(payload: Uint8Array): Map<string, number> {
  const numbers = new Map<string, number>();
  const visit = (value: unknown, path: string, depth: number) => {
    const number = toNumber(value);
    if (number !== undefined) {
      numbers.set(path || WHOLE_PAYLOAD, number);
    } else if (typeof value === "object" && value !== null && depth < MAX_DEPTH) {
      for (const [key, member] of Object.entries(value)) {
        if (numbers.size >= MAX_FIELDS) return;
        const isName = !Array.isArray(value) && /^[\p{L}\d_-]+$/u.test(key);
        const index = Array.isArray(value) ? key : JSON.stringify(key);
        visit(member, isName ? [path, key].filter(Boolean).join(".") : `${path}[${index}]`, depth + 1);
      }
    }
  };
  visit(parse(toText(payload).trim()), "", 0);
  return numbers;
}

function parse(text: string): unknown {
  try {
    return JSON.parse(text);
  } catch {
    return text;
  }
}

function toNumber(value: unknown): number | undefined {
  const isDecimal = typeof value === "string" && /^[+-]?(\d+(\.\d*)?|\.\d+)(e[+-]?\d+)?$/i.test(value.trim());
  const isNumeric = isDecimal || typeof value === "number" || typeof value === "boolean";
  return isNumeric && Number.isFinite(Number(value)) ? Number(value) : undefined;
}
