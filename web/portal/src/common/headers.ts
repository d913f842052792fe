import { ApiError } from "@weirmq/client/api";

/** HTTP headers from lines such as `Authorization: Bearer TOKEN`. It is undefined if there are none. */
export function parseHeaders(text: string): Record<string, string> | undefined {
  const lines = text.split("\n").filter((line) => line.trim() !== "");
  const pairs = lines.map((line) => {
    const [, name, value] = /^([^:]*):(.*)$/s.exec(line) ?? [];
    if (name === undefined || value === undefined)
      throw new ApiError(400, "write each on a line of its own, as Name: value", "headers");
    return [name.trim(), value.trim()] as const;
  });
  return pairs.length > 0 ? Object.fromEntries(pairs) : undefined;
}
