/** A panel that runs `src/page`. */

import { encode } from "@msgpack/msgpack";
import { Disposable, Uri, ViewColumn, type WebviewPanel, window } from "vscode";
import type { FromPage, ToPage } from "../model";
import { showError } from "../notify";

export class Page {
  readonly panel: WebviewPanel;
  /** What is to be sent once the page has loaded. */
  #early?: ToPage[] = [];
  #isClosed = false;

  constructor(root: Uri, title: string, handle: (letter: FromPage) => unknown) {
    const files = Uri.joinPath(root, "dist/page");
    const options = { enableScripts: true, retainContextWhenHidden: true, localResourceRoots: [files] };
    const column = window.activeTextEditor ? ViewColumn.Beside : ViewColumn.Active;
    this.panel = window.createWebviewPanel("weirmq", title, column, options);
    this.panel.iconPath = Uri.joinPath(root, "media/icon.png");
    this.panel.onDidDispose(() => (this.#isClosed = true));
    const { webview } = this.panel;
    webview.onDidReceiveMessage((letter: FromPage) => {
      if (letter.is === "ready") {
        const early = this.#early;
        this.#early = undefined;
        early?.forEach((one) => this.send(one));
      }
      new Promise((resolve) => resolve(handle(letter))).catch(showError);
    });
    const link = (name: string) => webview.asWebviewUri(Uri.joinPath(files, name)).toString();
    const own = webview.cspSource;
    webview.html = `<!doctype html>
      <html lang="en">
        <head>
          <meta charset="utf-8">
          <meta http-equiv="Content-Security-Policy" content="default-src 'none'; script-src ${own}; style-src ${own}">
          <link rel="stylesheet" href="${link("page.css")}">
        </head>
        <body><main></main><script type="module" src="${link("page.js")}"></script></body>
      </html>`;
  }

  get isVisible(): boolean {
    return !this.#isClosed && this.panel.visible;
  }

  /** As one buffer, which the editor passes on without looking at thousands of messages. */
  send(letter: ToPage): void {
    if (this.#early) this.#early.push(letter);
    else if (!this.#isClosed)
      void this.panel.webview.postMessage(encode(letter, { ignoreUndefined: true }).slice());
  }

  /** These end when it closes. */
  own(...things: Disposable[]): void {
    this.panel.onDidDispose(() => void Disposable.from(...things).dispose());
  }
}
