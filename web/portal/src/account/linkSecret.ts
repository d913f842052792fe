import { useEffect, useState } from "react";

function fragment(): string {
  return location.hash === "#main" ? "" : location.hash.slice(1);
}

/** The secret of the link that has led to this page. It is taken out of the address bar and the history. */
export function useLinkSecret(): string {
  const [secret, setSecret] = useState(fragment);
  useEffect(() => {
    const hide = () => fragment() && history.replaceState(null, "", location.pathname);
    const follow = () => {
      if (fragment()) setSecret(fragment());
      hide();
    };
    hide();
    addEventListener("hashchange", follow);
    return () => removeEventListener("hashchange", follow);
  }, []);
  return secret;
}
