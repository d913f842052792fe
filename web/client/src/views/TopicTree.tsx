import { ChevronDown, ChevronRight } from "lucide-react";
import { type KeyboardEvent, type ReactNode, useState } from "react";
import { plural } from "../format";
import type { Branch, Tree } from "../tree";
import { VirtualList } from "../ui/VirtualList";
import { Name } from "../ui/Text";

/** A tree with up to this many topics starts with every branch open. */
const EXPAND_ALL_LIMIT = 40;

interface Props<T> {
  tree: Tree<T>;
  selected?: string;
  onSelect: (topic: string) => void;
  children: (value: T) => ReactNode;
}

export function TopicTree<T>({ tree, selected, onSelect, children }: Props<T>) {
  const [opened, setOpened] = useState<ReadonlyMap<string, boolean>>(new Map());
  const isOpen = (branch: Branch<T>) =>
    opened.get(branch.path) ?? (tree.root.size <= EXPAND_ALL_LIMIT || branch.depth === 1);
  const open = (branch: Branch<T>, state: boolean) => setOpened(new Map(opened).set(branch.path, state));
  const rows = tree.rows(isOpen);
  const selectedIndex = rows.findIndex((branch) => branch.path === selected);
  const onKey = ({ key }: KeyboardEvent) => {
    const branch = rows[selectedIndex];
    if (branch && (key === "ArrowRight" || key === "ArrowLeft")) open(branch, key === "ArrowRight");
  };
  return (
    <VirtualList
      label="Topics"
      role="tree"
      items={rows}
      selected={selectedIndex}
      onKey={onKey}
      onSelect={(branch, byPointer) => {
        if (byPointer && branch.hasChildren) open(branch, !isOpen(branch));
        onSelect(branch.path);
      }}
      rowProps={(branch) => ({
        "aria-level": branch.depth,
        "aria-expanded": branch.hasChildren ? isOpen(branch) : undefined,
      })}
    >
      {(branch) => (
        <>
          <span className="twisty" style={{ marginLeft: (branch.depth - 1) * 16 }}>
            {branch.hasChildren && (isOpen(branch) ? <ChevronDown /> : <ChevronRight />)}
          </span>
          <span className="topic">
            {branch.level ? <Name>{branch.level}</Name> : <i className="muted">empty level</i>}
          </span>
          {branch.value === undefined ? (
            <span className="muted">{plural(branch.size, "topic")}</span>
          ) : (
            children(branch.value)
          )}
        </>
      )}
    </VirtualList>
  );
}
