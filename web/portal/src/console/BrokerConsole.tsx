import { responseBody } from "@weirmq/client/api";
import { type ConnectionSettings, randomHex } from "@weirmq/client/model";
import { temporaryCredentials } from "../tabState";
import { api } from "../queries";
import { Console, ownAddress } from "./Console";

const PREFIX = "portal-";
const LIFETIME_SECONDS = 60 * 60;
/** A credential with less than this left is not used for a new connection. */
const MIN_REMAINING_MS = 5 * 60 * 1000;

export function BrokerConsole({ broker }: { broker: string }) {
  return (
    <Console
      scope={`brokers/${broker}`}
      title="An MQTT client in your browser"
      about="One click connects to this broker with a credential that lasts an hour, and subscribes to everything."
      filter={{ filter: "#", qos: 2 }}
      usernameHint="For this one, leave the username empty to get a credential that lasts an hour."
      prepare={(settings) => addTemporaryCredential(broker, settings)}
    />
  );
}

async function addTemporaryCredential(
  broker: string,
  settings: ConnectionSettings,
): Promise<ConnectionSettings> {
  const isTemporary = new RegExp(`^${PREFIX}[0-9a-f]{8}(@|$)`).test(settings.username);
  // Never send this broker's credential to another server.
  if (settings.url.trim() !== ownAddress())
    return isTemporary ? { ...settings, username: "", password: "" } : settings;
  if (settings.username && !isTemporary) return settings;
  let credential = temporaryCredentials.get(broker);
  if (!credential || Date.parse(credential.expires_at ?? "") - Date.now() < MIN_REMAINING_MS) {
    const fields = { username: PREFIX + randomHex(4), expires_in: LIFETIME_SECONDS, temporary: true };
    credential = await responseBody(
      api.POST("/api/v1/brokers/{broker}/credentials", { params: { path: { broker } }, body: fields }),
    );
    temporaryCredentials.set(broker, credential);
  }
  return { ...settings, username: credential.username, password: credential.password ?? "" };
}
