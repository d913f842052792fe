/** A tree of topics, with one branch for each level. */

/** Deeper levels are joined into one, so that no topic can make the tree deep. */
const MAX_DEPTH = 16;
const byName = new Intl.Collator("en", { numeric: true });

export class Branch<T> {
  value?: T;
  /** The number of topics at and below this branch. */
  size = 0;
  readonly level: string;
  readonly path: string;
  readonly depth: number;
  readonly #children = new Map<string, Branch<T>>();
  #sorted: Branch<T>[] = [];

  constructor(level: string, path: string, depth: number) {
    this.level = level;
    this.path = path;
    this.depth = depth;
  }

  get hasChildren(): boolean {
    return this.#children.size > 0;
  }

  /** Sorted by name. Sorting again is cheap, because only the new children are out of order. */
  get children(): Branch<T>[] {
    if (this.#sorted.length < this.#children.size) {
      const added = [...this.#children.values()].slice(this.#sorted.length);
      this.#sorted = [...this.#sorted, ...added].sort((a, b) => byName.compare(a.level, b.level));
    }
    return this.#sorted;
  }

  existingChild(level: string): Branch<T> | undefined {
    return this.#children.get(level);
  }

  child(level: string): Branch<T> {
    const child =
      this.#children.get(level) ??
      new Branch(level, this.depth ? `${this.path}/${level}` : level, this.depth + 1);
    this.#children.set(level, child);
    return child;
  }
}

export class Tree<T> {
  readonly root = new Branch<T>("", "", 0);
  readonly #leaves = new Map<string, Branch<T>>();

  get(topic: string): T | undefined {
    return this.#leaves.get(topic)?.value;
  }

  /** The branch with this path, whether or not it is a topic itself. */
  find(path: string): Branch<T> | undefined {
    let branch: Branch<T> | undefined = this.root;
    for (const level of levelsOf(path)) branch = branch?.existingChild(level);
    return branch;
  }

  values(): T[] {
    return Array.from(this.#leaves.values(), (leaf) => leaf.value as T);
  }

  set(topic: string, value: T): void {
    let branch = this.#leaves.get(topic);
    if (!branch) {
      branch = this.root;
      branch.size++;
      for (const level of levelsOf(topic)) {
        branch = branch.child(level);
        branch.size++;
      }
      this.#leaves.set(topic, branch);
    }
    branch.value = value;
  }

  /** The branches that can be seen, from top to bottom. */
  rows(isOpen: (branch: Branch<T>) => boolean): Branch<T>[] {
    const below = (branch: Branch<T>): Branch<T>[] =>
      branch.children.flatMap((child) =>
        child.hasChildren && isOpen(child) ? [child, ...below(child)] : child,
      );
    return below(this.root);
  }
}

function levelsOf(topic: string): string[] {
  const levels = topic.split("/");
  if (levels.length > MAX_DEPTH) levels.push(levels.splice(MAX_DEPTH - 1).join("/"));
  return levels;
}
