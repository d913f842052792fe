import { AreaField } from "@weirmq/client/ui/Fields";
import type { ComponentProps } from "react";

/** PEM text, which can be pasted or read from a file. */
export function PemField(props: ComponentProps<typeof AreaField>) {
  return (
    <div className="stack tight">
      <AreaField className="mono" rows={3} placeholder="-----BEGIN" {...props} />
      <input
        type="file"
        aria-label={`File for ${props.label}`}
        onChange={(event) => void event.target.files?.[0]?.text().then(props.onChange)}
      />
    </div>
  );
}
