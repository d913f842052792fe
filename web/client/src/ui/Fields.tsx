import { Plus, X } from "lucide-react";
import { type ComponentProps, type ReactNode, useId, useState } from "react";
import type { Pair } from "../model";
import { Sentence } from "./Text";

interface Labelled {
  label: string;
  hint?: ReactNode;
  error?: string;
}

interface Bound<T> extends Labelled {
  value: T;
  onChange: (value: T) => void;
}

type Rest<Tag extends "input" | "textarea"> = Omit<ComponentProps<Tag>, "value" | "onChange">;

/** Topics and names must reach the server as they were typed. */
const VERBATIM = { autoCapitalize: "off", autoCorrect: "off", autoComplete: "off", spellCheck: false };

/** The `value` and `onChange` for one member of an object. */
export function fieldBinder<T>(object: T, change: (object: T) => void) {
  return <K extends keyof T>(key: K) => ({
    value: object[key],
    onChange: (value: T[K]) => change({ ...object, [key]: value }),
  });
}

function Field({ label, hint, error, control }: Labelled & { control: (props: object) => ReactNode }) {
  const id = useId();
  const note = error ?? hint;
  return (
    <div className="field">
      <label htmlFor={id}>{label}</label>
      {control({
        id,
        "aria-describedby": note ? `${id}-note` : undefined,
        "aria-invalid": error ? true : undefined,
      })}
      {note && (
        <small id={`${id}-note`} role={error ? "alert" : undefined}>
          {error ? <Sentence>{error}</Sentence> : hint}
        </small>
      )}
    </div>
  );
}

export function TextField({
  label,
  hint,
  error,
  value,
  onChange,
  ...rest
}: Omit<Bound<string>, "value"> & { value?: string } & Rest<"input">) {
  const control = (props: object) => (
    <input
      {...VERBATIM}
      {...props}
      {...rest}
      value={value ?? ""}
      onChange={(event) => onChange(event.target.value)}
    />
  );
  return <Field {...{ label, hint, error, control }} />;
}

/** For a name, client id or filter. Spaces that are typed around it are left out of the value. */
export function NameField({ value = "", onChange, ...rest }: ComponentProps<typeof TextField>) {
  const [typed, setTyped] = useState<string>();
  const change = (text: string) => {
    setTyped(text);
    onChange(text.trim());
  };
  return (
    <TextField
      {...rest}
      pattern={rest.required ? ".*\\S.*" : undefined}
      title={rest.required ? "More than spaces" : undefined}
      value={typed?.trim() === value ? typed : value}
      onChange={change}
      onBlur={() => setTyped(undefined)}
    />
  );
}

/** A topic is taken as it is typed, because one with a stray space may be the very one to try. */
export function TopicField(props: ComponentProps<typeof TextField>) {
  const hasSpace = props.value !== props.value?.trim();
  const hint = hasSpace ? "It begins or ends with a space, which makes it another topic." : props.hint;
  return <TextField className="mono" {...props} hint={hint} />;
}

export function AreaField({
  label,
  hint,
  error,
  value,
  onChange,
  ...rest
}: Bound<string> & Rest<"textarea">) {
  const control = (props: object) => (
    <textarea
      {...VERBATIM}
      {...props}
      {...rest}
      value={value}
      onChange={(event) => onChange(event.target.value)}
    />
  );
  return <Field {...{ label, hint, error, control }} />;
}

/** An optional integer. */
export function NumberField({ value, onChange, ...rest }: Bound<number | undefined> & Rest<"input">) {
  const change = (text: string) => onChange(text === "" ? undefined : Number(text));
  return (
    <TextField
      type="number"
      inputMode="numeric"
      min={0}
      {...rest}
      value={value?.toString()}
      onChange={change}
    />
  );
}

export type Options<T> = readonly (readonly [value: T, label: string])[];

export function Select<T>({
  label,
  hint,
  error,
  value,
  onChange,
  options,
}: Bound<T> & { options: Options<T> }) {
  const control = (props: object) => (
    <select
      {...props}
      value={Math.max(
        0,
        options.findIndex(([option]) => option === value),
      )}
      onChange={(event) => onChange(options[event.target.selectedIndex]?.[0] as T)}
    >
      {options.map(([, text], index) => (
        <option key={index} value={index}>
          {text}
        </option>
      ))}
    </select>
  );
  return <Field {...{ label, hint, error, control }} />;
}

export function Check({ label, value, onChange }: Omit<Bound<boolean>, "value"> & { value?: boolean }) {
  return (
    <label className="check">
      <input type="checkbox" checked={value ?? false} onChange={(event) => onChange(event.target.checked)} />
      {label}
    </label>
  );
}

/** A row of radio buttons. */
export function Choice<T>({ label, value, onChange, options }: Bound<T> & { options: Options<T> }) {
  const name = useId();
  return (
    <div className="choice" role="radiogroup" aria-label={label}>
      {options.map(([option, text]) => (
        <label key={text}>
          <input type="radio" name={name} checked={option === value} onChange={() => onChange(option)} />
          {text}
        </label>
      ))}
    </div>
  );
}

export function PairsField({
  label,
  value = [],
  onChange,
  noun = "property",
}: Omit<Bound<Pair[]>, "value"> & { value?: Pair[]; noun?: string }) {
  return (
    <fieldset className="stack tight">
      <legend>{label}</legend>
      {value.map((pair, row) => (
        <div className="row nowrap" key={row}>
          {(["Name", "Value"] as const).map((part, column) => (
            <input
              {...VERBATIM}
              key={part}
              aria-label={`${part} ${row + 1}`}
              placeholder={part}
              value={pair[column]}
              onChange={(event) => onChange(value.with(row, pair.with(column, event.target.value) as Pair))}
            />
          ))}
          <IconButton label={`Remove ${noun} ${row + 1}`} onClick={() => onChange(value.toSpliced(row, 1))}>
            <X />
          </IconButton>
        </div>
      ))}
      <button type="button" className="quiet start" onClick={() => onChange([...value, ["", ""]])}>
        <Plus /> Add a {noun}
      </button>
    </fieldset>
  );
}

export function IconButton({ label, ...rest }: { label: string } & ComponentProps<"button">) {
  return <button type="button" className="icon" aria-label={label} title={label} {...rest} />;
}

/** Uses the browser's validation, and expands a collapsed section that has an invalid field. */
export function Form({
  onSubmit,
  className = "stack",
  ...rest
}: { onSubmit: () => void } & Omit<ComponentProps<"form">, "onSubmit">) {
  return (
    <form
      {...rest}
      className={className}
      onInvalid={(event) => (event.target as Element).closest("details")?.setAttribute("open", "")}
      onSubmit={(event) => {
        event.preventDefault();
        onSubmit();
      }}
    />
  );
}
