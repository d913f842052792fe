import { Empty } from "@weirmq/client/ui/Text";
import { Component, type ReactNode } from "react";

/** Shows the error and a Reload button where a bug would otherwise leave a blank page. */
export class ErrorBoundary extends Component<{ children: ReactNode }, { error?: unknown }> {
  state: { error?: unknown } = {};

  static getDerivedStateFromError(error: unknown) {
    return { error };
  }

  render() {
    const { error } = this.state;
    if (error === undefined) return this.props.children;
    return (
      <Empty title="This page has failed">
        <p>{error instanceof Error && error.message}</p>
        <button onClick={() => location.reload()}>Reload</button>
      </Empty>
    );
  }
}
