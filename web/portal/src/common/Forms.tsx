import type { ApiError } from "@weirmq/client/api";
import { Dialog } from "@weirmq/client/ui/Dialog";
import { Form, TextField } from "@weirmq/client/ui/Fields";
import { Notice } from "@weirmq/client/ui/Text";
import { type ReactNode, useState } from "react";
import { type Call, useChange } from "../queries";

export const DAY_SECONDS = 86_400;
export const LIFETIMES = [
  [undefined, "Never"],
  [DAY_SECONDS, "In a day"],
  [30 * DAY_SECONDS, "In 30 days"],
  [365 * DAY_SECONDS, "In a year"],
] as const;

interface SubmitProps {
  change: { error: ApiError | null; isPending: boolean };
  /** The fields that show their own errors. */
  fields?: string[];
  onCancel?: () => void;
  look?: "primary" | "danger";
  disabled?: boolean;
  children: ReactNode;
}

/** The end of a form: what went wrong, and its buttons. */
export function Submit({
  change: { error, isPending },
  fields = [],
  onCancel,
  look = "primary",
  disabled,
  children,
}: SubmitProps) {
  return (
    <>
      {error && !fields.includes(error.field ?? "") && <Notice tone="bad">{error.message}</Notice>}
      <div className={onCancel ? "row last" : "row submit"}>
        {onCancel && (
          <button type="button" onClick={onCancel}>
            Cancel
          </button>
        )}
        <button className={look} disabled={disabled || isPending}>
          {children}
        </button>
      </div>
    </>
  );
}

interface ConfirmProps<T> {
  verb: string;
  title: string;
  /** For a loss that is large: what has to be typed first. */
  mustType?: string;
  call: () => Call<T>;
  done?: (answer: T) => void;
  children: ReactNode;
}

/** A button for what cannot be undone. It asks first. */
export function Confirm<T>(props: ConfirmProps<T> & { quiet?: boolean }) {
  const [isOpen, setOpen] = useState(false);
  return (
    <>
      <button type="button" className={props.quiet ? "quiet" : "danger"} onClick={() => setOpen(true)}>
        {props.verb}
      </button>
      {isOpen && <Question {...props} onClose={() => setOpen(false)} />}
    </>
  );
}

function Question<T>({
  verb,
  title,
  mustType,
  call,
  done,
  onClose,
  children,
}: ConfirmProps<T> & { onClose: () => void }) {
  const [typed, setTyped] = useState("");
  const change = useChange(call, (answer) => {
    onClose();
    done?.(answer);
  });
  return (
    <Dialog title={title} onClose={onClose}>
      <Form onSubmit={change.mutate}>
        <p>{children}</p>
        {mustType && <TextField label={`Type ${mustType} to go on`} value={typed} onChange={setTyped} />}
        <Submit
          change={change}
          onCancel={onClose}
          look="danger"
          disabled={!!mustType && typed.trim() !== mustType}
        >
          {verb}
        </Submit>
      </Form>
    </Dialog>
  );
}
