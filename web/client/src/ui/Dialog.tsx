import { X } from "lucide-react";
import { type ReactNode, useId, useLayoutEffect, useRef } from "react";
import { IconButton } from "./Fields";

/** It is open for as long as it is rendered. */
export function Dialog(props: { title: string; onClose: () => void; wide?: boolean; children: ReactNode }) {
  const ref = useRef<HTMLDialogElement>(null);
  const id = useId();
  useLayoutEffect(() => {
    const opener = document.activeElement as HTMLElement | null;
    ref.current?.showModal();
    ref.current?.querySelector<HTMLElement>("input, select, textarea")?.focus();
    return () => void queueMicrotask(() => opener?.focus());
  }, []);
  return (
    <dialog
      ref={ref}
      className={props.wide ? "wide" : undefined}
      aria-labelledby={id}
      onClose={(event) => event.target === event.currentTarget && props.onClose()}
    >
      <header className="row spread nowrap">
        <h2 id={id}>{props.title}</h2>
        <IconButton label="Close" onClick={props.onClose}>
          <X />
        </IconButton>
      </header>
      {props.children}
    </dialog>
  );
}
