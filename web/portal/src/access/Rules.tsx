import type { Schema } from "@weirmq/client/api";
import { IconButton, NameField, Select, fieldBinder } from "@weirmq/client/ui/Fields";
import { ArrowUp, Plus, X } from "lucide-react";

type Rule = Schema["Rule"];

const EFFECTS = [
  ["allow", "Allow"],
  ["deny", "Deny"],
] as const;
const ACTIONS = [
  ["all", "Both"],
  ["publish", "Publish"],
  ["subscribe", "Subscribe"],
] as const;
export const FIRST_RULE: Rule = { effect: "allow", action: "all", filter: "devices/%c/#" };

export function usesClientId(rules?: Rule[] | null): boolean {
  return rules?.some((rule) => rule.filter.split("/").includes("%c")) ?? false;
}

/** The names under which the API reports a mistake in each rule. */
export function ruleFields(rules: Rule[]): string[] {
  return rules.map((_, index) => `acl[${index}].filter`);
}

export function Rules({
  rules,
  onChange,
  errors,
}: {
  rules: Rule[];
  onChange: (rules: Rule[]) => void;
  errors: (string | undefined)[];
}) {
  return (
    <div className="stack tight">
      <small>
        The first rule that matches decides, and no match denies. A level <code>%c</code> stands for the
        client id, and <code>%u</code> for the username.
      </small>
      {rules.map((rule, index) => {
        const bind = fieldBinder(rule, (changed) => onChange(rules.with(index, changed)));
        const without = rules.toSpliced(index, 1);
        return (
          <fieldset key={index} className="rule" aria-label={`Rule ${index + 1}`}>
            <Select<string> label="Effect" options={EFFECTS} {...bind("effect")} />
            <Select<string> label="Action" options={ACTIONS} {...bind("action")} />
            <NameField label="Filter" className="mono" required error={errors[index]} {...bind("filter")} />
            <IconButton
              label="Move up"
              disabled={index === 0}
              onClick={() => onChange(without.toSpliced(index - 1, 0, rule))}
            >
              <ArrowUp />
            </IconButton>
            <IconButton label="Remove" onClick={() => onChange(without)}>
              <X />
            </IconButton>
          </fieldset>
        );
      })}
      <button
        type="button"
        className="quiet start"
        onClick={() => onChange([...rules, { ...FIRST_RULE, filter: "" }])}
      >
        <Plus /> Add a rule
      </button>
    </div>
  );
}
