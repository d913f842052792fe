/** Programs that connect, subscribe and publish, ready to be run as they are. */

import type { Schema } from "@weirmq/client/api";
import { type Target, isTls, parseUrl } from "./target";

export interface Snippet {
  title: string;
  note?: string;
  code: string;
}

export interface Tool {
  name: string;
  supports: (listener: Schema["Listener"]) => boolean;
  /** Instructions to follow before running the snippet. */
  setup: string;
  snippets: (target: Target) => Snippet[];
}

export const CA_FILE = "ca.pem";

/** esp-mqtt announces its buffer's size as its Maximum Packet Size. The default is 1,024. */
const ESP32_BUFFER_BYTES = 16_384;

const shell = (word: string) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", `'\\''`)}'`);
/** A valid string literal in Python, JavaScript and C, because no name or password holds a control character. */
const quoted = (text: string) => JSON.stringify(text);
const lines = (...all: (string | false | undefined)[]) =>
  all.filter((line) => typeof line === "string").join("\n");

function passwordOf({ login }: Target) {
  return login && !login.hasCertificate ? login : undefined;
}

function mosquitto(target: Target): Snippet[] {
  const { listener, login, topics } = target;
  const { host, port, isTls } = parseUrl(listener);
  // These programs send a client certificate only with --cafile or --capath.
  const publicTrust = listener.mutual_tls ? ["--capath", "/etc/ssl/certs"] : ["--tls-use-os-certs"];
  const trust = listener.own_ca ? ["--cafile", CA_FILE] : publicTrust;
  const pair = listener.mutual_tls ? ["--cert", "client.pem", "--key", "client.key"] : [];
  const user = passwordOf(target);
  const command = (program: string, clientId: string | undefined, rest: string[]) => {
    const where = [program, "-V", "5", "-h", host, "-p", port, ...(isTls ? trust : []), ...pair];
    const who = [
      ...(user ? ["-u", user.username, "-P", user.password] : []),
      ...(clientId ? ["-i", clientId] : []),
    ];
    return [where, who, [...rest, "-q", "1"]]
      .filter((words) => words.length > 0)
      .map((words) => words.map(shell).join(" "))
      .join(" \\\n  ");
  };
  const { publish, subscribe } = topics;
  const clientId = login?.clientId;
  // Two programs with one client id would disconnect each other.
  const hasOneId = !!login?.needsClientId && publish !== undefined && subscribe !== undefined;
  if (hasOneId && publish === subscribe) {
    const rest = ["-t", publish, "-e", publish, "-v", "-m", "Hello from mosquitto_rr"];
    return [{ title: "Publish and receive", code: command("mosquitto_rr", clientId, rest) }];
  }
  const snippets = [];
  if (subscribe !== undefined) {
    const ownId = login && !login.needsClientId ? `${clientId}-sub` : clientId;
    snippets.push({ title: "Subscribe", code: command("mosquitto_sub", ownId, ["-t", subscribe, "-v"]) });
  }
  if (publish !== undefined) {
    const note = hasOneId ? "Stop the other command first. Both need the same client id." : undefined;
    const rest = ["-t", publish, "-m", "Hello from mosquitto_pub"];
    snippets.push({ title: "Publish", note, code: command("mosquitto_pub", clientId, rest) });
  }
  return snippets;
}

/** A program ends at the first message if it can get one, and otherwise once its own is acknowledged. */
function endsAtMessage({ topics: { publish, subscribe } }: Target): boolean {
  return publish === undefined || publish === subscribe;
}

function python(target: Target): Snippet[] {
  const { listener, login, topics } = target;
  const { publish, subscribe } = topics;
  const user = passwordOf(target);
  const stop = "    client.disconnect()  # Remove this line to go on listening.";
  const { host, port, path, isTls, isWebSocket } = parseUrl(listener);
  const tls = [
    listener.own_ca && `ca_certs="${CA_FILE}"`,
    listener.mutual_tls && 'certfile="client.pem", keyfile="client.key"',
  ];
  const code = lines(
    "import paho.mqtt.client as mqtt",
    "",
    "",
    "def on_connect(client, userdata, flags, reason, properties):",
    "    if reason.is_failure:",
    '        raise SystemExit(f"Refused: {reason}")',
    subscribe !== undefined && `    client.subscribe(${quoted(subscribe)}, qos=1)`,
    publish !== undefined && `    client.publish(${quoted(publish)}, "Hello from Python", qos=1)`,
    "",
    "",
    "def on_subscribe(client, userdata, mid, reasons, properties):",
    "    if reasons[0].is_failure:",
    '        raise SystemExit(f"Subscription refused: {reasons[0]}")',
    '    print("Subscribed.", flush=True)',
    "",
    "",
    "def on_publish(client, userdata, mid, reason, properties):",
    "    if reason.is_failure:",
    '        raise SystemExit(f"Publish refused: {reason}")',
    '    print("Published.")',
    !endsAtMessage(target) && stop,
    "",
    "",
    "def on_message(client, userdata, message):",
    "    print(message.topic, message.payload)",
    endsAtMessage(target) && stop,
    "",
    "",
    "client = mqtt.Client(",
    "    mqtt.CallbackAPIVersion.VERSION2,",
    login && `    client_id=${quoted(login.clientId)},`,
    "    protocol=mqtt.MQTTv5,",
    isWebSocket && '    transport="websockets",',
    ")",
    isWebSocket && path !== "" && `client.ws_set_options(path=${quoted(path)})`,
    user && `client.username_pw_set(${quoted(user.username)}, ${quoted(user.password)})`,
    isTls && `client.tls_set(${tls.filter(Boolean).join(", ")})`,
    "client.on_connect = on_connect",
    "client.on_subscribe = on_subscribe",
    "client.on_publish = on_publish",
    "client.on_message = on_message",
    `client.connect(${quoted(host)}, ${port})`,
    "client.loop_forever()",
  );
  return [{ title: "hello.py", code }];
}

function javascript(target: Target): Snippet[] {
  const { listener, login, topics } = target;
  const { publish, subscribe } = topics;
  const user = passwordOf(target);
  const stop = "client.end(); // Remove this line to go on listening.";
  const code = lines(
    (listener.own_ca || listener.mutual_tls) && 'import { readFileSync } from "node:fs";',
    'import mqtt from "mqtt";',
    "",
    `const client = await mqtt.connectAsync(${quoted(listener.url)}, {`,
    "  protocolVersion: 5,",
    login && `  clientId: ${quoted(login.clientId)},`,
    user && `  username: ${quoted(user.username)},`,
    user && `  password: ${quoted(user.password)},`,
    listener.own_ca && `  ca: readFileSync("${CA_FILE}"),`,
    listener.mutual_tls && '  cert: readFileSync("client.pem"),\n  key: readFileSync("client.key"),',
    "});",
    'client.on("message", (topic, payload) => {',
    "  console.log(topic, payload.toString());",
    endsAtMessage(target) && `  ${stop}`,
    "});",
    subscribe !== undefined && `await client.subscribeAsync(${quoted(subscribe)}, { qos: 1 });`,
    subscribe !== undefined && 'console.log("Subscribed.");',
    publish !== undefined &&
      `await client.publishAsync(${quoted(publish)}, "Hello from MQTT.js", { qos: 1 });`,
    publish !== undefined && 'console.log("Published.");',
    !endsAtMessage(target) && stop,
  );
  return [{ title: "hello.mjs", code }];
}

function esp32(target: Target): Snippet[] {
  const { listener, login, topics } = target;
  const { publish, subscribe } = topics;
  const user = passwordOf(target);
  const hasBundle = isTls(listener) && !listener.own_ca;
  const embedded = (name: string, file: string) => [
    `// In main/CMakeLists.txt, add ${file} to EMBED_TXTFILES of idf_component_register.`,
    `extern const char ${name}[] asm("_binary_${file.replace(".", "_")}_start");`,
    "",
  ];
  const code = lines(
    "#include <stdio.h>",
    hasBundle && '#include "esp_crt_bundle.h"',
    '#include "mqtt_client.h"',
    "",
    ...(listener.own_ca ? embedded("ca_pem", CA_FILE) : []),
    ...(listener.mutual_tls
      ? [...embedded("client_pem", "client.pem"), ...embedded("client_key", "client.key")]
      : []),
    "static void on_event(void *arg, esp_event_base_t base, int32_t id, void *data)",
    "{",
    "    esp_mqtt_event_handle_t event = data;",
    "    if (id == MQTT_EVENT_CONNECTED) {",
    subscribe !== undefined && `        esp_mqtt_client_subscribe(event->client, ${quoted(subscribe)}, 1);`,
    publish !== undefined &&
      `        esp_mqtt_client_publish(event->client, ${quoted(publish)}, "Hello from an ESP32", 0, 1, 0);`,
    "    } else if (id == MQTT_EVENT_DATA) {",
    '        printf("%.*s %.*s\\n", event->topic_len, event->topic, event->data_len, event->data);',
    "    }",
    "}",
    "",
    "// Call this once the network is up.",
    "void start_mqtt(void)",
    "{",
    "    const esp_mqtt_client_config_t config = {",
    `        .broker.address.uri = ${quoted(listener.url)},`,
    hasBundle && "        .broker.verification.crt_bundle_attach = esp_crt_bundle_attach,",
    listener.own_ca && "        .broker.verification.certificate = ca_pem,",
    login && `        .credentials.client_id = ${quoted(login.clientId)},`,
    user && `        .credentials.username = ${quoted(user.username)},`,
    user && `        .credentials.authentication.password = ${quoted(user.password)},`,
    listener.mutual_tls && "        .credentials.authentication.certificate = client_pem,",
    listener.mutual_tls && "        .credentials.authentication.key = client_key,",
    "        .session.protocol_ver = MQTT_PROTOCOL_V_5,",
    `        .buffer.size = ${ESP32_BUFFER_BYTES}, // Also its Maximum Packet Size. The broker drops larger messages.`,
    "    };",
    "    const esp_mqtt5_connection_property_config_t properties = {",
    "        .receive_maximum = 5, // The broker holds back the rest until these are acknowledged.",
    "        .request_problem_info = true,",
    "    };",
    "    esp_mqtt_client_handle_t client = esp_mqtt_client_init(&config);",
    "    esp_mqtt5_client_set_connect_property(client, &properties);",
    "    esp_mqtt_client_register_event(client, MQTT_EVENT_ANY, on_event, NULL);",
    "    esp_mqtt_client_start(client);",
    "}",
  );
  return [{ title: "mqtt.c", code }];
}

const any = () => true;

export const MOSQUITTO: Tool = {
  name: "Mosquitto",
  supports: (listener) => !parseUrl(listener).isWebSocket,
  setup: "Install mosquitto-clients, and run each command in a terminal of its own.",
  snippets: mosquitto,
};
export const ESP32: Tool = {
  name: "ESP32",
  supports: any,
  setup:
    "For esp-mqtt with ESP-IDF 5 or later. On ESP-IDF 6, first run `idf.py add-dependency espressif/mqtt`. Set `CONFIG_MQTT_PROTOCOL_5=y` in sdkconfig.",
  snippets: esp32,
};
export const TOOLS: Tool[] = [
  MOSQUITTO,
  {
    name: "Python",
    supports: any,
    setup: "Run `pip install paho-mqtt`, and then `python hello.py`.",
    snippets: python,
  },
  {
    name: "MQTT.js",
    supports: any,
    setup: "Run `npm install mqtt`, and then `node hello.mjs`.",
    snippets: javascript,
  },
  ESP32,
];
