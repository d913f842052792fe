import { type ApiError, CHANGED_ELSEWHERE } from "@weirmq/client/api";
import { Dialog } from "@weirmq/client/ui/Dialog";
import { Form, TextField } from "@weirmq/client/ui/Fields";
import { Notice } from "@weirmq/client/ui/Text";
import { type ReactNode, use, useState } from "react";
import { type Call, useApiMutation } from "../queries";
import { MayChange } from "./permission";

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
  /** An error begins with the name of the member that it is about. */
  namesField?: boolean;
  /** What to do if the change was refused because of one made elsewhere. */
  ifOutdated?: string;
  onCancel?: () => void;
  look?: "primary" | "danger";
  disabled?: boolean;
  children: ReactNode;
}

/** The end of a form: what went wrong, and its buttons. */
export function Submit({
  change: { error, isPending },
  fields = [],
  namesField,
  ifOutdated = "Close this, look at it as it is now, and decide again.",
  onCancel,
  look = "primary",
  disabled,
  children,
}: SubmitProps) {
  const prefix = namesField && error?.field ? `In "${error.field}": ` : "";
  return (
    <>
      {error && !fields.includes(error.field ?? "") && (
        <Notice tone="bad">
          {error.status === CHANGED_ELSEWHERE ? `${error.message} ${ifOutdated}` : prefix + error.message}
        </Notice>
      )}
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
  /** Text that the user must type to confirm a very destructive action. */
  mustType?: string;
  call: () => Call<T>;
  /** It is offered once `call` has been refused as outdated, for something that never stops changing. */
  regardless?: { verb: string; call: () => Call<T> };
  done?: (answer: T) => void;
  children: ReactNode;
}

/**
 * A button for an irreversible action, which asks for confirmation. The dialog keeps the text and the call that it
 * was opened with, so the request is about what the user has read.
 */
export function Confirm<T>(props: ConfirmProps<T> & { quiet?: boolean }) {
  const [opened, setOpened] = useState<ConfirmProps<T>>();
  if (!use(MayChange)) return null;
  return (
    <>
      <button type="button" className={props.quiet ? "quiet" : "danger"} onClick={() => setOpened(props)}>
        {props.verb}
      </button>
      {opened && <ConfirmDialog {...opened} onClose={() => setOpened(undefined)} />}
    </>
  );
}

function ConfirmDialog<T>({
  verb,
  title,
  mustType,
  call,
  regardless,
  done,
  onClose,
  children,
}: ConfirmProps<T> & { onClose: () => void }) {
  const [typed, setTyped] = useState("");
  const finish = (answer: T) => {
    onClose();
    done?.(answer);
  };
  const change = useApiMutation(call, finish);
  const forced = useApiMutation(regardless?.call ?? call, finish);
  const isOutdated = change.error?.status === CHANGED_ELSEWHERE;
  return (
    <Dialog title={title} onClose={onClose}>
      <Form onSubmit={change.mutate}>
        <p>{children}</p>
        {mustType && <TextField label={`Type ${mustType} to confirm`} value={typed} onChange={setTyped} />}
        <Submit
          change={change}
          onCancel={onClose}
          look="danger"
          disabled={isOutdated || (!!mustType && typed.trim() !== mustType)}
        >
          {verb}
        </Submit>
      </Form>
      {isOutdated && regardless && (
        <Form onSubmit={forced.mutate}>
          <Submit change={forced} look="danger">
            {regardless.verb}
          </Submit>
        </Form>
      )}
    </Dialog>
  );
}
