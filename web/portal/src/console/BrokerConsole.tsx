import { body } from "@weirmq/client/api";
import { type Settings, randomHex } from "@weirmq/client/model";
import { passes } from "../tabState";
import { api } from "../queries";
import { Console, ownAddress } from "./Console";

const PREFIX = "portal-";
const PASS_SECONDS = 60 * 60;
/** A credential with less than this left is not used for a new connection. */
const LEAST_LEFT_MS = 5 * 60 * 1000;

export function BrokerConsole({ broker }: { broker: string }) {
  return (
    <Console
      place={`brokers/${broker}`}
      title="An MQTT client in your browser"
      about="One click connects to this broker with a credential that lasts an hour, and subscribes to everything."
      filter={{ filter: "#", qos: 2 }}
      usernameHint="For this one, leave the username empty to get a credential that lasts an hour."
      prepare={(settings) => addPass(broker, settings)}
    />
  );
}

async function addPass(broker: string, settings: Settings): Promise<Settings> {
  const hasPass = new RegExp(`^${PREFIX}[0-9a-f]{8}(@|$)`).test(settings.username);
  // This broker's credential is not for other servers to see.
  if (settings.url.trim() !== ownAddress())
    return hasPass ? { ...settings, username: "", password: "" } : settings;
  if (settings.username && !hasPass) return settings;
  let pass = passes.get(broker);
  if (!pass || Date.parse(pass.expires_at ?? "") - Date.now() < LEAST_LEFT_MS) {
    const terms = { username: PREFIX + randomHex(4), expires_in: PASS_SECONDS, temporary: true };
    pass = await body(
      api.POST("/api/v1/brokers/{broker}/credentials", { params: { path: { broker } }, body: terms }),
    );
    passes.set(broker, pass);
  }
  return { ...settings, username: pass.username, password: pass.password ?? "" };
}
