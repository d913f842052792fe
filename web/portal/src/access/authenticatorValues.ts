/** An authenticator as its form shows it, and as the API takes it. */

import type { Schema } from "@weirmq/client/api";
import { parseHeaders } from "../common/headers";

export type KeySource = "jwks_url" | "public_key" | "secret";
export type Values = ReturnType<typeof toValues>;

/** `secret`, `headers` and `crl` start empty, and then stay as the server has them. */
export function toValues(one?: Schema["Authenticator"]) {
  const keySource: KeySource = !one || one.jwks_url ? "jwks_url" : one.public_key ? "public_key" : "secret";
  return {
    name: one?.name ?? "",
    type: one?.type ?? "x509",
    role: one?.role ?? undefined,
    /** Undefined leaves the choice to the server. */
    pinned: one?.pinned ?? undefined,
    ca: one?.ca ?? "",
    crl: "",
    removesCrl: false,
    subject: one?.subject ?? "cn",
    issuer: one?.issuer ?? "",
    audience: one?.audience ?? "",
    keySource,
    jwks_url: one?.jwks_url ?? "",
    public_key: one?.public_key ?? "",
    secret: "",
    subject_claim: one?.subject_claim ?? "",
    allow_no_expiry: one?.allow_no_expiry ?? false,
    url: one?.url ?? "",
    headers: "",
    removesHeaders: false,
  };
}

/** `null` takes a member away, and `undefined` leaves it. */
export function toSettings(values: Values): Schema["AuthenticatorSettings"] {
  const common = { type: values.type, role: values.role ?? null, pinned: values.pinned ?? null };
  const ca = values.ca || null;
  if (values.type === "x509")
    return {
      ...common,
      ca,
      subject: values.subject,
      crl: values.removesCrl ? null : values.crl || undefined,
    };
  if (values.type === "http")
    return {
      ...common,
      ca,
      url: values.url,
      headers: values.removesHeaders ? null : parseHeaders(values.headers),
    };
  return {
    ...common,
    issuer: values.issuer || null,
    audience: values.audience || null,
    subject_claim: values.subject_claim || null,
    allow_no_expiry: values.allow_no_expiry,
    ca: values.keySource === "jwks_url" ? ca : null,
    jwks_url: null,
    public_key: null,
    secret: null,
    [values.keySource]: values[values.keySource] || undefined,
  };
}
