/** A panel that runs `src/page`. */

import { encode } from "@msgpack/msgpack";
import { Disposable, Uri, ViewColumn, type WebviewPanel, window } from "vscode";
import type { PageMessage, HostMessage } from "../model";
import { showError } from "../notify";

export class Panel {
  readonly panel: WebviewPanel;
  /** Messages to send once the page has loaded. */
  #pending?: HostMessage[] = [];
  #isClosed = false;

  constructor(root: Uri, title: string, handle: (message: PageMessage) => unknown) {
    const files = Uri.joinPath(root, "dist/page");
    const options = { enableScripts: true, retainContextWhenHidden: true, localResourceRoots: [files] };
    const column = window.activeTextEditor ? ViewColumn.Beside : ViewColumn.Active;
    this.panel = window.createWebviewPanel("weirmq", title, column, options);
    this.panel.iconPath = Uri.joinPath(root, "media/icon.png");
    this.panel.onDidDispose(() => (this.#isClosed = true));
    const { webview } = this.panel;
    webview.onDidReceiveMessage((message: PageMessage) => {
      if (message.type === "ready") {
        const pending = this.#pending;
        this.#pending = undefined;
        pending?.forEach((one) => this.send(one));
      }
      new Promise((resolve) => resolve(handle(message))).catch(showError);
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

  /** Sends one binary buffer, so that the editor does not have to serialise thousands of MQTT messages. */
  send(message: HostMessage): void {
    if (this.#pending) this.#pending.push(message);
    else if (!this.#isClosed)
      void this.panel.webview.postMessage(encode(message, { ignoreUndefined: true }).slice());
  }

  /** Disposes of these when the panel closes. */
  own(...disposables: Disposable[]): void {
    this.panel.onDidDispose(() => void Disposable.from(...disposables).dispose());
  }
}
