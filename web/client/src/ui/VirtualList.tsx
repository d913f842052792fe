import { useVirtualizer } from "@tanstack/react-virtual";
import { type KeyboardEvent, type ReactNode, useId, useRef } from "react";

const ROW_PIXELS = 30;

interface Props<T> {
  label: string;
  role: "listbox" | "tree";
  items: readonly T[];
  /** The index of the selected item, or -1. */
  selected: number;
  onSelect: (item: T, byPointer: boolean) => void;
  onKey?: (event: KeyboardEvent) => void;
  onScroll?: (isAtTop: boolean) => void;
  rowProps?: (item: T) => object;
  children: (item: T) => ReactNode;
}

/** A list of any length that draws only what is in view. The arrow keys move through it. */
export function VirtualList<T>({
  label,
  role,
  items,
  selected,
  onSelect,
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
    const target = { ArrowDown: selected + 1, ArrowUp: selected - 1, Home: 0, End: items.length - 1 }[
      event.key
    ];
    if (target === undefined) return onKey?.(event);
    event.preventDefault();
    const item = items[target];
    if (item === undefined) return;
    onSelect(item, false);
    view.scrollToIndex(target);
  };
  return (
    <div
      ref={ref}
      className="rows"
      role={role}
      aria-label={label}
      aria-activedescendant={selected < 0 ? undefined : `${id}-${selected}`}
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
              aria-selected={index === selected}
              style={{ top: start, height: ROW_PIXELS }}
              onClick={() => onSelect(item, true)}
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
