/** State that lives in the URL's query, so that Back, a reload and a copied link all keep it. */

import { navigate, useSearch } from "wouter/use-browser-location";

/** The parameter with the cursors of a paged list. */
export const PAGE_PARAMETER = "pages";

export function useUrlParameters(): URLSearchParams {
  return new URLSearchParams(useSearch());
}

/** An empty value removes its parameter. With `replace`, Back skips the state before. */
export function setUrlParameters(values: Record<string, string>, { replace = false } = {}): void {
  const parameters = new URLSearchParams(location.search);
  const before = parameters.toString();
  for (const [name, value] of Object.entries(values)) {
    if (value) parameters.set(name, value);
    else parameters.delete(name);
  }
  const query = parameters.toString();
  if (query !== before) navigate(location.pathname + (query && `?${query}`), { replace });
}

/** A setting of a view, such as its search or order. Changing it goes back to the first page. */
export function useUrlText(name: string): [string, (value: string) => void] {
  const set = (value: string) => setUrlParameters({ [name]: value, [PAGE_PARAMETER]: "" }, { replace: true });
  return [useUrlParameters().get(name) ?? "", set];
}

/** Like {@link useUrlText}, for one of several options. The first is the default. */
export function useUrlChoice<T extends string | number>(
  name: string,
  options: readonly [readonly [T, string], ...(readonly [T, string])[]],
): [T, (value: T) => void] {
  const [text, setText] = useUrlText(name);
  const [[first]] = options;
  const chosen = options.find(([option]) => String(option) === text)?.[0] ?? first;
  return [chosen, (value) => setText(value === first ? "" : String(value))];
}
