/// <reference types="vscode-webview" />

import { ignoreRepeatedClicks } from "@weirmq/client/doubleClick";
import "@weirmq/client/styles/base.css";
import "@weirmq/client/styles/views.css";
import { useEffect } from "react";
import { createRoot } from "react-dom/client";
import { ClientPage } from "./ClientPage";
import { ConnectionPage } from "./ConnectionPage";
import { send } from "./host";
import "./theme.css";

/** Each page shows nothing until the host sends it a message. */
function Pages() {
  useEffect(() => send({ type: "ready" }), []);
  return (
    <>
      <ConnectionPage />
      <ClientPage />
    </>
  );
}

ignoreRepeatedClicks();
createRoot(document.querySelector("main") as HTMLElement).render(<Pages />);
