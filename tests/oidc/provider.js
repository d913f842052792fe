/**
 * A real OpenID provider on loopback, which gives devices JWT access tokens by the client credentials grant.
 * Usage: provider.js PORT KEY_FILE...  The first key signs, and all are published.
 */

import { createPrivateKey } from "node:crypto";
import { readFileSync } from "node:fs";
import { basename } from "node:path";
import Provider from "oidc-provider";

const [port, ...keyFiles] = process.argv.slice(2);
const keys = keyFiles.map((file) => ({
  ...createPrivateKey(readFileSync(file)).export({ format: "jwk" }),
  kid: basename(file),
}));

const provider = new Provider(`http://127.0.0.1:${port}`, {
  jwks: { keys },
  clients: ["pump-1", "pump-2"].map((name) => ({
    client_id: name,
    client_secret: `secret of ${name}`,
    grant_types: ["client_credentials"],
    token_endpoint_auth_method: "client_secret_post",
    id_token_signed_response_alg: "ES256",
    redirect_uris: [],
    response_types: [],
  })),
  features: {
    devInteractions: { enabled: false },
    clientCredentials: { enabled: true },
    resourceIndicators: {
      enabled: true,
      getResourceServerInfo: (_context, audience) => ({
        audience,
        scope: "",
        accessTokenFormat: "jwt",
        jwt: { sign: { alg: "ES256", kid: keys[0].kid } },
      }),
    },
  },
  ttl: { ClientCredentials: 600 },
});
provider.listen(Number(port), "127.0.0.1", () => console.log("listening"));
