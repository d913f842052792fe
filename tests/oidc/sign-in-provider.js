/**
 * A real OpenID provider on loopback, at which people sign in. It asks for no password. The login is also the user's
 * preferred username and the start of their address.
 * Usage: sign-in-provider.js PORT REDIRECT_URI
 */

import { text } from "node:stream/consumers";
import Provider from "oidc-provider";

const [port, redirectUri] = process.argv.slice(2);
const LOGIN_FORM = `<!doctype html><title>Provider</title><form method="post"><label>Login <input name="login"></label>
  <button>Sign in at the provider</button><button name="refuse" value="1">Refuse</button></form>`;

const provider = new Provider(`http://localhost:${port}`, {
  clients: [{ client_id: "weirmq", client_secret: "a secret: with + and %", redirect_uris: [redirectUri] }],
  claims: { email: ["email", "email_verified"], profile: ["preferred_username"] },
  pkce: { required: () => true },
  features: { devInteractions: { enabled: false } },
  findAccount: (_context, login) => ({
    accountId: login,
    claims: () => ({
      sub: login,
      preferred_username: login,
      email: `${login}@example.com`,
      email_verified: login !== "unverified",
    }),
  }),
});

provider.use(async (context, next) => {
  if (!context.path.startsWith("/interaction/")) return next();
  if (context.method === "GET") return Object.assign(context, { type: "html", body: LOGIN_FORM });
  const form = new URLSearchParams(await text(context.req));
  const accountId = form.get("login");
  const grant = new provider.Grant({ accountId, clientId: "weirmq" });
  grant.addOIDCScope("openid profile email");
  const result = form.has("refuse")
    ? { error: "access_denied" }
    : { login: { accountId }, consent: { grantId: await grant.save() } };
  context.redirect(await provider.interactionResult(context.req, context.res, result));
});
provider.listen(Number(port), "127.0.0.1", () => console.log("listening"));
