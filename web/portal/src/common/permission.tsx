/** Keeps from a broker's viewer the controls that the server would refuse. */

import { type ComponentProps, createContext, use } from "react";

export const MayChange = createContext(true);

/** A button that leads to a change. */
export function ChangeButton(props: ComponentProps<"button">) {
  return use(MayChange) ? <button {...props} /> : null;
}
