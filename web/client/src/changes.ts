/** The members of a form's values that the user has changed. */
export function changedFields<T extends object>(original: T, edited: T): Partial<T> {
  const keys = Object.keys({ ...original, ...edited }) as (keyof T)[];
  const changed = keys.filter((key) => JSON.stringify(original[key]) !== JSON.stringify(edited[key]));
  return Object.fromEntries(changed.map((key) => [key, edited[key]])) as Partial<T>;
}
