import { useVirtualizer } from "@tanstack/react-virtual";
import { type KeyboardEvent, type ReactNode, useId, useRef } from "react";

const ROW_PIXELS = 30;

interface Props<T> {
  label: string;
  role: "listbox" | "tree";
  items: readonly T[];
  /** The place of the chosen one, or -1. */
  chosen: number;
  onChoose: (item: T, byPointer: boolean) => void;
  onKey?: (event: KeyboardEvent) => void;
  onScroll?: (isAtTop: boolean) => void;
  rowProps?: (item: T) => object;
  children: (item: T) => ReactNode;
}

/** A list of any length that draws only what is in view. The arrow keys move through it. */
export function Rows<T>({
  label,
  role,
  items,
  chosen,
  onChoose,
  onKey,
  onScroll,
  rowProps,
  children,
}: Props<T>) {
  const ref = useRef<HTMLDivElement>(null);
  const id = useId();
  const view = useVirtualizer({
    count: items.length,
    getScrollElement: () => ref.current,
    estimateSize: () => ROW_PIXELS,
    overscan: 4,
  });
  const move = (event: KeyboardEvent) => {
    const place = { ArrowDown: chosen + 1, ArrowUp: chosen - 1, Home: 0, End: items.length - 1 }[event.key];
    if (place === undefined) return onKey?.(event);
    event.preventDefault();
    const item = items[place];
    if (item === undefined) return;
    onChoose(item, false);
    view.scrollToIndex(place);
  };
  return (
    <div
      ref={ref}
      className="rows"
      role={role}
      aria-label={label}
      aria-activedescendant={chosen < 0 ? undefined : `${id}-${chosen}`}
      tabIndex={0}
      onKeyDown={move}
      onScroll={(event) => onScroll?.(event.currentTarget.scrollTop === 0)}
    >
      <div role="presentation" style={{ height: view.getTotalSize() }}>
        {view.getVirtualItems().map(({ index, start }) => {
          const item = items[index] as T;
          return (
            <div
              key={index}
              id={`${id}-${index}`}
              role={role === "tree" ? "treeitem" : "option"}
              aria-selected={index === chosen}
              style={{ top: start, height: ROW_PIXELS }}
              onClick={() => onChoose(item, true)}
              {...rowProps?.(item)}
            >
              {children(item)}
            </div>
          );
        })}
      </div>
    </div>
  );
}
