import { QueryClientProvider } from "@tanstack/react-query";
import "@weirmq/client/styles/base.css";
import "@weirmq/client/styles/views.css";
import { ignoreRepeatedClicks } from "@weirmq/client/doubleClick";
import { createRoot } from "react-dom/client";
import { App } from "./App";
import { ErrorBoundary } from "./common/ErrorBoundary";
import { applyTheme } from "./common/Theme";
import { queries } from "./queries";
import "./styles/theme.css";
import "./styles/layout.css";
import "./styles/figures.css";

applyTheme();
ignoreRepeatedClicks();
createRoot(document.getElementById("root") as HTMLElement).render(
  <ErrorBoundary>
    <QueryClientProvider client={queries}>
      <App />
    </QueryClientProvider>
  </ErrorBoundary>,
);
