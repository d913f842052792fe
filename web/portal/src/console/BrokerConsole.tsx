import { type Schema, responseBody } from "@weirmq/client/api";
import { type Login, randomHex } from "@weirmq/client/model";
import { api, usePlans } from "../queries";
import { temporaryCredentials } from "../tabState";
import { Console } from "./Console";

const LIFETIME_SECONDS = 60 * 60;
/** A credential with less than this left is not used for a new connection. */
const MIN_REMAINING_MS = 5 * 60 * 1000;

export function BrokerConsole({ broker: { name, plan: planName } }: { broker: Schema["Broker"] }) {
  const plan = usePlans().find((one) => one.name === planName);
  const rates = [plan?.messages_per_second, plan?.client_messages_per_second].filter((rate) => rate != null);
  return (
    <Console
      scope={`brokers/${name}`}
      broker={name}
      about="One click connects to this broker with a credential that lasts an hour, and subscribes to everything."
      filter={{ filter: "#", qos: 2 }}
      rateLimit={rates.length > 0 ? Math.min(...rates) : undefined}
      supplyLogin={() => temporaryLogin(name)}
    />
  );
}

/** Its sessions are kept from nobody, so the device itself and this page after a reload can both take them. */
async function temporaryLogin(broker: string): Promise<Login> {
  let credential = temporaryCredentials.get(broker);
  if (!credential || !(await isUsable(broker, credential))) {
    const body = {
      username: `portal-${randomHex(4)}`,
      expires_in: LIFETIME_SECONDS,
      temporary: true,
      yields_sessions: true,
    };
    credential = await responseBody(
      api.POST("/api/v1/brokers/{broker}/credentials", { params: { path: { broker } }, body }),
    );
    temporaryCredentials.set(broker, credential);
  }
  return { username: credential.username, password: credential.password ?? "" };
}

/** It may have been revoked or changed in any window. */
async function isUsable(
  broker: string,
  { username, etag, expires_at }: Schema["Credential"],
): Promise<boolean> {
  if (Date.parse(expires_at ?? "") - Date.now() < MIN_REMAINING_MS) return false;
  const params = { path: { broker, username } };
  return (await api.GET("/api/v1/brokers/{broker}/credentials/{username}", { params })).data?.etag === etag;
}
