/** A broker's address as people type it. */

import type { ConnectionSettings } from "./model";

/**
 * Moves a username and password out of the address, where they would be shown and saved in the clear.
 * `URL` cannot do that: for it, a #, ? or / in a password ends the host. Throws an error for the user if it
 * is unclear what an @ means.
 */
export function withoutLoginInAddress(settings: ConnectionSettings): ConnectionSettings {
  const url = settings.url.trim();
  const [, scheme = "", login, rest = ""] = /^(\w+:\/\/)?(.*)@(.*)$/.exec(url) ?? [];
  if (login === undefined) return { ...settings, url };
  if (/^(ws|http)/i.test(scheme) && /[/?#]/.test(login)) {
    throw new Error(
      "It is unclear where the host begins. Put a login in Username and Password, and write any other @ as %40.",
    );
  }
  const [username = "", ...password] = login.split(":").map(percentDecoded);
  return {
    ...settings,
    url: scheme + rest,
    username: username || settings.username,
    password: password.join(":") || settings.password,
  };
}

/** Text that is not validly percent-encoded is meant as it is. */
function percentDecoded(text: string): string {
  try {
    return decodeURIComponent(text);
  } catch {
    return text;
  }
}
