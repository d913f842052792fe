/** A profile's certificates and key. They are validated here, because Node.js ignores a bad one or gives an obscure code. */

import { X509Certificate, createPrivateKey } from "node:crypto";
import { readFile, stat } from "node:fs/promises";
import { homedir } from "node:os";
import { isAbsolute } from "node:path";
import { type ConnectionOptions, createSecureContext } from "node:tls";
import type { Tls } from "../model";

/** About four times the size of a bundle of all public CAs. */
const MAX_FILE_BYTES = 1 << 20;

export async function loadTls(tls: Tls): Promise<ConnectionOptions> {
  return {
    rejectUnauthorized: !tls.isUnchecked,
    servername: tls.serverName.trim() || undefined,
    ca: tls.caFile.trim() ? await readCertificates("The CA file", tls.caFile) : undefined,
    ...(await loadIdentity(tls)),
  };
}

async function loadIdentity({ certFile, keyFile, passphrase }: Tls): Promise<ConnectionOptions> {
  if (!certFile.trim()) {
    if (keyFile.trim()) throw new Error("A key needs its client certificate.");
    return {};
  }
  if (/\.(p12|pfx)\W*$/i.test(certFile)) {
    const identity = { pfx: await read("The client certificate", certFile), passphrase };
    withErrorMessage(
      () => createSecureContext(identity),
      "The PKCS#12 file does not open. Check its passphrase",
    );
    return identity;
  }
  const cert = await readCertificates("The client certificate", certFile);
  const text = new TextDecoder().decode(await read("The key", keyFile.trim() || certFile));
  if (!text.includes("PRIVATE KEY-----")) {
    throw new Error(`${keyFile.trim() || certFile} holds no private key in PEM form.`);
  }
  const key = withErrorMessage(
    () => createPrivateKey({ key: text, passphrase }),
    "The key does not open. Check its passphrase",
  );
  if (!new X509Certificate(cert).checkPrivateKey(key)) {
    throw new Error("The key does not belong to the client certificate.");
  }
  return { cert, key: key.export({ type: "pkcs8", format: "pem" }) };
}

/** Reads a PEM or DER file, and returns PEM. */
async function readCertificates(what: string, path: string): Promise<string> {
  const bytes = await read(what, path);
  const parts = bytes.toString().match(/-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----/g) ?? [
    bytes,
  ];
  const message = `${what} ${path} is not a certificate in PEM or DER form`;
  return parts.map((part) => withErrorMessage(() => new X509Certificate(part).toString(), message)).join("");
}

async function read(what: string, typed: string): Promise<Buffer> {
  // Windows puts quotes around a copied path.
  const path = typed
    .trim()
    .replace(/^"(.*)"$/, "$1")
    .replace(/^~(?=[\\/])/, homedir);
  if (!isAbsolute(path)) throw new Error(`${what} needs an absolute path, not ${path}.`);
  try {
    const stats = await stat(path);
    if (!stats.isFile() || stats.size > MAX_FILE_BYTES) throw new Error("it must be a file of at most 1 MiB");
    return await readFile(path);
  } catch (cause) {
    throw new Error(`${what} cannot be read: ${(cause as Error).message}.`, { cause });
  }
}

function withErrorMessage<T>(work: () => T, message: string): T {
  try {
    return work();
  } catch (cause) {
    throw new Error(`${message}.`, { cause });
  }
}
