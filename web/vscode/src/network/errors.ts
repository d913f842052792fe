/** What the errors of sockets and TLS mean for the user. */

import type { Outcome } from "@weirmq/client/model";

type Explanation = [signs: RegExp, name: string, advice: string];

export const UNTRUSTED = "The certificate is not trusted";

/** The first pattern that matches the error's code or message applies. */
const EXPLANATIONS: Explanation[] = [
  [
    /ECONNREFUSED/,
    "Connection refused",
    "Nothing listens there. Check the port, and that the broker is running.",
  ],
  [/ENOTFOUND|EAI_AGAIN/, "Unknown host", "Check the host's name, and the network."],
  [
    /E(HOST|NET)UNREACH|ETIMEDOUT/,
    "Cannot reach the host",
    "Check the address, the network and any firewall.",
  ],
  [/ALERT_CERTIFICATE_REQUIRED/, "The server wants a client certificate", "Give one in the settings."],
  [
    /ALERT_(UNKNOWN_CA|BAD_CERT|CERTIFICATE_|UNSUPPORTED_CERT|DECRYPT_ERROR)/,
    "The server has refused the client certificate",
    "Use one that is current, from a CA that the server trusts.",
  ],
  [
    /ALTNAME_INVALID/,
    "The certificate is for another name",
    "Connect by a name that it has, or give that as the server name in the settings.",
  ],
  [
    /CERT_(HAS_EXPIRED|NOT_YET_VALID)/,
    "The certificate is out of date",
    "Renew it, or check this machine's clock.",
  ],
  [
    /SELF_SIGNED|UNABLE_TO_(GET_ISSUER|VERIFY)|CERT_SIGNATURE|INVALID_CA/,
    UNTRUSTED,
    "Give the certificate of the CA that signed it as the CA file in the settings.",
  ],
  [
    /WRONG_VERSION_NUMBER|PACKET_LENGTH_TOO_LONG|before secure TLS/,
    "The port does not answer with TLS",
    "Check the port, or use mqtt:// or ws://.",
  ],
  [/ERR_SSL|EPROTO/, "TLS has failed", "The server may want a client certificate, or another TLS version."],
  [
    /Unexpected server response|subprotocol|HPE_|socket hang up/i,
    "No MQTT over WebSocket there",
    "Check the port, and the path, which is often /mqtt.",
  ],
];

export function explain(error: NodeJS.ErrnoException, url: URL): Outcome | undefined {
  // Report a reset as a plain close. The session explains it, depending on whether a CONNACK has arrived.
  const explanation = EXPLANATIONS.find(([pattern]) => pattern.test(`${error.code} ${error.message}`));
  if (!explanation && /ECONNRESET|EPIPE/.test(error.code ?? "")) return undefined;
  const [, name = "The connection has failed", advice] = explanation ?? [];
  // Only a cause that has no explanation is given in the library's own words.
  const cause = explanation
    ? undefined
    : ((error as { reason?: string }).reason ?? (error.message || error.code));
  return { ok: false, name, reason: [url.host, cause].filter(Boolean).join(": "), advice };
}
