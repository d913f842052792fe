/** Shows untrusted text safely in the editor's own widgets. */

import type { Outcome } from "@weirmq/client/model";
import { visible } from "@weirmq/client/payload";
import { formatOutcome } from "@weirmq/client/reasons";
import { window } from "vscode";

const MAX_CHARACTERS = 500;

/** Makes one short line with no link or icon syntax, because a link can run a command. */
export function sanitize(text: string): string {
  return visible(text.slice(0, MAX_CHARACTERS))
    .replace(/\s/g, " ")
    .replace(/([\]$])\(/g, "$1\u2060(");
}

export function describe(outcome: Outcome): string {
  const reason = outcome.reason && `: ${sanitize(outcome.reason).replace(/\.$/, "")}`;
  return `${formatOutcome(outcome)}${reason ?? ""}. ${outcome.advice ?? ""}`.trim();
}

export function showError(error: unknown): void {
  void window.showErrorMessage(sanitize(error instanceof Error ? error.message : String(error)));
}
