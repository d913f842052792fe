/** Other people's text in the editor's own widgets. */

import type { Outcome } from "@weirmq/client/model";
import { visible } from "@weirmq/client/payload";
import { headline } from "@weirmq/client/reasons";
import { window } from "vscode";

const MAX_CHARACTERS = 500;

/** One short line, without what the editor would make a link or an icon of. A link can run a command. */
export function plain(text: string): string {
  return visible(text.slice(0, MAX_CHARACTERS))
    .replace(/\s/g, " ")
    .replace(/([\]$])\(/g, "$1\u2060(");
}

export function describe(outcome: Outcome): string {
  const reason = outcome.reason && `: ${plain(outcome.reason).replace(/\.$/, "")}`;
  return `${headline(outcome)}${reason ?? ""}. ${outcome.advice ?? ""}`.trim();
}

export function showError(error: unknown): void {
  void window.showErrorMessage(plain(error instanceof Error ? error.message : String(error)));
}
