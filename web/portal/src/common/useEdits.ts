import { CHANGED_ELSEWHERE } from "@weirmq/client/api";
import { changedFields } from "@weirmq/client/changes";
import { useState } from "react";

export const REBASED =
  "The form now shows it as it is, with your own changes to the fields that nobody else has changed. Check it, and save again.";

/**
 * A form's values for something that may change elsewhere meanwhile. `base` is the version that the form shows,
 * and so the one to name in `If-Match`. After `rebase`, that is the latest, with the user's changes on top.
 * A field that both have changed shows the other's value, which would otherwise be overwritten unseen.
 */
export function useEdits<Item, Values extends object>(latest: Item, toValues: (item: Item) => Values) {
  const [base, setBase] = useState(latest);
  const [changes, setChanges] = useState<Partial<Values>>({});
  const original = toValues(base);
  return {
    base,
    changes,
    values: { ...original, ...changes },
    setValues: (values: Values) => setChanges(changedFields(original, values)),
    rebase: (newer: Item) => {
      const theirs = changedFields(original, toValues(newer));
      const kept = Object.entries(changes).filter(([field]) => !(field in theirs));
      setChanges(Object.fromEntries(kept) as Partial<Values>);
      setBase(newer);
    },
  };
}

/** Resolves to the same answer, after reading the latest version for `rebase` if the change was refused as outdated. */
export async function rebasingOnConflict<Answer extends { response: Response }, Item>(
  change: Promise<Answer>,
  readLatest: () => Promise<{ data?: Item }>,
  rebase: (latest: Item) => void,
): Promise<Answer> {
  const answer = await change;
  const latest = answer.response.status === CHANGED_ELSEWHERE ? (await readLatest()).data : undefined;
  if (latest) rebase(latest);
  return answer;
}
