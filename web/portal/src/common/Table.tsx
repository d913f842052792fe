import { IconButton } from "@weirmq/client/ui/Fields";
import { ChevronLeft, ChevronRight } from "lucide-react";
import { type ReactNode, useEffect, useEffectEvent, useState } from "react";
import type { Paging } from "../queries";

const TYPING_MS = 200;

export interface Column<T> {
  name: string;
  cell: (item: T) => ReactNode;
  kind?: "number" | "actions" | "long";
}

interface Props<T> {
  label: string;
  items: T[];
  id: (item: T) => string;
  columns: (Column<T> | false)[];
  empty?: ReactNode;
  paging?: Paging;
}

/** On a phone, each row becomes a small card. */
export function Table<T>({ label, items, id, columns: given, empty, paging }: Props<T>) {
  const columns = given.filter((column) => column !== false);
  return (
    <>
      {items.length === 0 ? (
        empty
      ) : (
        <div className="table">
          <table aria-label={label}>
            <thead>
              <tr>
                {columns.map(({ name, kind }) => (
                  <th key={name} scope="col" className={kind}>
                    <span>{name}</span>
                  </th>
                ))}
              </tr>
            </thead>
            <tbody>
              {items.map((item) => (
                <tr key={id(item)}>
                  {columns.map(({ name, kind, cell }) => (
                    <td key={name} className={kind} data-name={name}>
                      {cell(item)}
                    </td>
                  ))}
                </tr>
              ))}
            </tbody>
          </table>
        </div>
      )}
      {paging && <Pages paging={paging} />}
    </>
  );
}

export function Pages({ paging: { number, previous, next } }: { paging: Paging }) {
  if (!previous && !next) return null;
  return (
    <nav className="row last pages" aria-label="Pages">
      <small>Page {number}</small>
      <IconButton label="Previous page" data-repeats disabled={!previous} onClick={previous}>
        <ChevronLeft />
      </IconButton>
      <IconButton label="Next page" data-repeats disabled={!next} onClick={next}>
        <ChevronRight />
      </IconButton>
    </nav>
  );
}

/** `onSearch` is called once typing pauses, without the spaces around the text. */
export function Search({
  label,
  value,
  onSearch,
}: {
  label: string;
  value: string;
  onSearch: (text: string) => void;
}) {
  const [typed, setTyped] = useState<string>();
  const [shown, setShown] = useState(value);
  if (shown !== value) {
    setShown(value);
    // Back or a link has changed it.
    if (typed?.trim() !== value) setTyped(undefined);
  }
  const search = useEffectEvent(onSearch);
  useEffect(() => {
    const timer = typed === undefined ? undefined : setTimeout(() => search(typed.trim()), TYPING_MS);
    return () => clearTimeout(timer);
  }, [typed]);
  return (
    <input
      type="search"
      aria-label={label}
      placeholder={label}
      autoCapitalize="off"
      spellCheck={false}
      value={typed ?? value}
      onChange={(event) => setTyped(event.target.value)}
      // So that the next click is not about the earlier search.
      onBlur={() => typed !== undefined && typed.trim() !== value && onSearch(typed.trim())}
    />
  );
}
