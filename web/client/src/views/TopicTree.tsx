import { ChevronDown, ChevronRight } from "lucide-react";
import { type KeyboardEvent, type ReactNode, useState } from "react";
import { counted } from "../format";
import type { Branch, Tree } from "../tree";
import { Rows } from "../ui/Rows";
import { Name } from "../ui/Text";

/** A tree with up to this many topics starts with every branch open. */
const FEW = 40;

interface Props<T> {
  tree: Tree<T>;
  chosen?: string;
  onChoose: (topic: string) => void;
  children: (value: T) => ReactNode;
}

export function TopicTree<T>({ tree, chosen, onChoose, children }: Props<T>) {
  const [opened, setOpened] = useState<ReadonlyMap<string, boolean>>(new Map());
  const isOpen = (branch: Branch<T>) =>
    opened.get(branch.path) ?? (tree.root.size <= FEW || branch.depth === 1);
  const open = (branch: Branch<T>, state: boolean) => setOpened(new Map(opened).set(branch.path, state));
  const rows = tree.rows(isOpen);
  const place = rows.findIndex((branch) => branch.path === chosen);
  const onKey = ({ key }: KeyboardEvent) => {
    const branch = rows[place];
    if (branch && (key === "ArrowRight" || key === "ArrowLeft")) open(branch, key === "ArrowRight");
  };
  return (
    <Rows
      label="Topics"
      role="tree"
      items={rows}
      chosen={place}
      onKey={onKey}
      onChoose={(branch, byPointer) => {
        if (byPointer && branch.hasChildren) open(branch, !isOpen(branch));
        onChoose(branch.path);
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
            <span className="muted">{counted(branch.size, "topic")}</span>
          ) : (
            children(branch.value)
          )}
        </>
      )}
    </Rows>
  );
}
