/** The selection and the file that the user was last working on. */

import { bytes as size } from "@weirmq/client/format";
import { type Disposable, type TextEditor, type Uri, window, workspace } from "vscode";

/** The last active editor. VS Code reports none while a panel has the focus. */
let last: TextEditor | undefined;

export function followEditors(): Disposable {
  last = window.activeTextEditor ?? window.visibleTextEditors[0];
  return window.onDidChangeActiveTextEditor((editor) => {
    if (editor) last = editor;
  });
}

function current(): TextEditor {
  if (!last || last.document.isClosed) throw new Error("Open a file first.");
  return last;
}

export function readSelection(maxBytes: number): Uint8Array {
  const { document, selections } = current();
  const ranges = selections.filter(({ isEmpty }) => !isEmpty).toSorted((a, b) => a.start.compareTo(b.start));
  if (ranges.length === 0) throw new Error("Select some text first.");
  return encode(ranges.map((range) => document.getText(range)).join("\n"), maxBytes);
}

/** Its bytes as they are on disk, unless it has unsaved changes. */
export async function readFile(maxBytes: number, uri: Uri = current().document.uri): Promise<Uint8Array> {
  const document = workspace.textDocuments.find((open) => open.uri.toString() === uri.toString());
  if (document?.isDirty || document?.isUntitled) return encode(document.getText(), maxBytes);
  checkSize((await workspace.fs.stat(uri)).size, maxBytes);
  return workspace.fs.readFile(uri);
}

function encode(text: string, maxBytes: number): Uint8Array {
  const bytes = new TextEncoder().encode(text);
  checkSize(bytes.length, maxBytes);
  return bytes;
}

function checkSize(length: number, max: number): void {
  if (length > max) throw new RangeError(`That is ${size(length)}, and the limit here is ${size(max)}.`);
}
