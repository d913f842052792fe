/** Formats numbers and times for display. */

const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const rounded = new Intl.NumberFormat("en", {
  maximumSignificantDigits: 3,
  roundingPriority: "morePrecision",
  maximumFractionDigits: 0,
});
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const dayAndTime = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });
const timeOfDay = new Intl.DateTimeFormat("en-GB", {
  hour: "2-digit",
  minute: "2-digit",
  second: "2-digit",
  fractionalSecondDigits: 3,
});

export function count(value: number): string {
  return whole.format(value);
}

export function compactCount(value: number): string {
  return compact.format(value);
}

export function plural(value: number, noun: string): string {
  return `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
}

export function bytes(value: number): string {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  const power = Math.min(Math.floor(Math.log2(Math.max(value, 1)) / 10), units.length - 1);
  return `${(power ? rounded : whole).format(value / 1024 ** power)} ${units[power]}`;
}

/** For a time that was measured. From two minutes on it has two units. */
export function duration(seconds: number): string {
  if (seconds > 0 && seconds < 1) return `${count(seconds * 1000)} ms`;
  if (seconds < 120) return `${seconds < 10 ? Number(seconds.toFixed(1)) : count(seconds)} s`;
  const smallestUnit = seconds < 86_400 ? 60 : 3600;
  const step = seconds < 3600 ? 1 : smallestUnit;
  return exactDuration(Math.round(seconds / step) * step);
}

/** For a setting, which must not be rounded. */
export function exactDuration(seconds: number): string {
  if (seconds < 120) return `${seconds} s`;
  const parts = [
    [Math.floor(seconds / 86_400), "d"],
    [Math.floor(seconds / 3600) % 24, "h"],
    [Math.floor(seconds / 60) % 60, "min"],
    [seconds % 60, "s"],
  ] as const;
  return parts.flatMap(([value, unit]) => (value > 0 ? `${count(value)} ${unit}` : [])).join(" ");
}

export function date(time: string | number): string {
  return dayAndTime.format(new Date(time));
}

export function clockTime(time: string | number): string {
  return timeOfDay.format(new Date(time));
}

const TERMS = new Map([
  ["qos", "QoS"],
  ["qos0", "QoS 0"],
  ["mqtt5", "MQTT 5"],
]);

/** A code such as `queue_full`, as words. */
export function humanize(code: string): string {
  const text = code
    .split(/[_-]/)
    .map((word) => TERMS.get(word) ?? word)
    .join(" ");
  return text.charAt(0).toUpperCase() + text.slice(1);
}
