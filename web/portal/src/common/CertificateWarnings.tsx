import { Notice } from "@weirmq/client/ui/Text";
import { api, useApiQuery } from "../queries";

const REFETCH_MS = 60_000;

/** For the operator: the server's certificates and client CAs that have expired, or soon will, and a failure to renew. */
export function CertificateWarnings() {
  const server = useApiQuery(["server"], () => api.GET("/api/v1/server"), REFETCH_MS).data;
  const acme = { warning: server?.acme_failure, expired: false };
  return [...(server?.certificates ?? []), acme].map(
    ({ warning, expired }, index) =>
      warning && (
        <Notice key={index} tone={expired ? "bad" : "warn"}>
          {warning.charAt(0).toUpperCase() + warning.slice(1)}.
        </Notice>
      ),
  );
}
