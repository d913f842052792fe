/** Programs that connect, subscribe and publish, ready to be run as they are. */

import type { Schema } from "@weirmq/client/api";

export interface Target {
  listener: Schema["Listener"];
  /** Without it, the client is anonymous. */
  login?: { username: string; password: string; clientId: string; isPinned: boolean };
  topic: string;
}

export interface Snippet {
  title: string;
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

function parseUrl({ url }: Schema["Listener"]) {
  const [, scheme = "", host = "", port = "", path = ""] =
    /^(\w+):\/\/\[?(.*?)\]?:(\d+)(\/.*)?$/.exec(url) ?? [];
  return {
    host,
    port,
    path,
    isTls: scheme === "mqtts" || scheme === "wss",
    isWebSocket: scheme.startsWith("ws"),
  };
}

export const isTls = (listener: Schema["Listener"]) => parseUrl(listener).isTls;

/** Prefers, in this order: no client certificate, no WebSocket, no CA file, and TLS. */
export function easiestFirst(listeners: Schema["Listener"][]): Schema["Listener"][] {
  const effort = (one: Schema["Listener"]) =>
    [one.mutual_tls, parseUrl(one).isWebSocket, one.own_ca, !isTls(one)].map(Number).join();
  return listeners.toSorted((a, b) => effort(a).localeCompare(effort(b)));
}

const shell = (word: string) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", `'\\''`)}'`);
/** A valid string literal in Python, JavaScript and C, because no name or password holds a control character. */
const quoted = (text: string) => JSON.stringify(text);
const lines = (...all: (string | false | undefined)[]) =>
  all.filter((line) => typeof line === "string").join("\n");

function mosquitto({ listener, login, topic }: Target): Snippet[] {
  const { host, port, isTls } = parseUrl(listener);
  const systemTrust = isTls ? ["--tls-use-os-certs"] : [];
  const trust = listener.own_ca ? ["--cafile", CA_FILE] : systemTrust;
  const pair = listener.mutual_tls ? ["--cert", "client.pem", "--key", "client.key"] : [];
  const command = (program: string, suffix: string, rest: string[]) => {
    const who = login
      ? ["-u", login.username, "-P", login.password, "-i", login.clientId + (login.isPinned ? "" : suffix)]
      : [];
    const groups = [[program, "-V", "5", "-h", host, "-p", port, ...trust, ...pair], who, rest];
    return groups
      .filter((words) => words.length > 0)
      .map((words) => words.map(shell).join(" "))
      .join(" \\\n  ");
  };
  return [
    { title: "Subscribe", code: command("mosquitto_sub", "-sub", ["-t", topic, "-q", "1", "-v"]) },
    {
      title: "Publish",
      code: command("mosquitto_pub", "", ["-t", topic, "-q", "1", "-m", "Hello from mosquitto_pub"]),
    },
  ];
}

function python({ listener, login, topic }: Target): Snippet[] {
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
    `    client.subscribe(${quoted(topic)}, qos=1)`,
    `    client.publish(${quoted(topic)}, "Hello from Python", qos=1)`,
    "",
    "",
    "def on_message(client, userdata, message):",
    "    print(message.topic, message.payload)",
    "    client.disconnect()  # Remove this line to go on listening.",
    "",
    "",
    "client = mqtt.Client(",
    "    mqtt.CallbackAPIVersion.VERSION2,",
    login && `    client_id=${quoted(login.clientId)},`,
    "    protocol=mqtt.MQTTv5,",
    isWebSocket && '    transport="websockets",',
    ")",
    isWebSocket && path !== "" && `client.ws_set_options(path=${quoted(path)})`,
    login && `client.username_pw_set(${quoted(login.username)}, ${quoted(login.password)})`,
    isTls && `client.tls_set(${tls.filter(Boolean).join(", ")})`,
    "client.on_connect = on_connect",
    "client.on_message = on_message",
    `client.connect(${quoted(host)}, ${port})`,
    "client.loop_forever()",
  );
  return [{ title: "hello.py", code }];
}

function javascript({ listener, login, topic }: Target): Snippet[] {
  const code = lines(
    (listener.own_ca || listener.mutual_tls) && 'import { readFileSync } from "node:fs";',
    'import mqtt from "mqtt";',
    "",
    `const client = await mqtt.connectAsync(${quoted(listener.url)}, {`,
    "  protocolVersion: 5,",
    login && `  clientId: ${quoted(login.clientId)},`,
    login && `  username: ${quoted(login.username)},`,
    login && `  password: ${quoted(login.password)},`,
    listener.own_ca && `  ca: readFileSync("${CA_FILE}"),`,
    listener.mutual_tls && '  cert: readFileSync("client.pem"),\n  key: readFileSync("client.key"),',
    "});",
    'client.on("message", (topic, payload) => {',
    "  console.log(topic, payload.toString());",
    "  client.end(); // Remove this line to go on listening.",
    "});",
    `await client.subscribeAsync(${quoted(topic)}, { qos: 1 });`,
    `await client.publishAsync(${quoted(topic)}, "Hello from MQTT.js", { qos: 1 });`,
  );
  return [{ title: "hello.mjs", code }];
}

function esp32({ listener, login, topic }: Target): Snippet[] {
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
    `        esp_mqtt_client_subscribe(event->client, ${quoted(topic)}, 1);`,
    `        esp_mqtt_client_publish(event->client, ${quoted(topic)}, "Hello from an ESP32", 0, 1, 0);`,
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
    login && `        .credentials.username = ${quoted(login.username)},`,
    login && `        .credentials.authentication.password = ${quoted(login.password)},`,
    listener.mutual_tls && "        .credentials.authentication.certificate = client_pem,",
    listener.mutual_tls && "        .credentials.authentication.key = client_key,",
    "        .session.protocol_ver = MQTT_PROTOCOL_V_5,",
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
  setup: "Install mosquitto-clients, and run each in a terminal of its own.",
  snippets: mosquitto,
};
export const ESP32: Tool = {
  name: "ESP32",
  supports: any,
  setup: "For esp-mqtt with ESP-IDF 5 or later. Set CONFIG_MQTT_PROTOCOL_5=y in sdkconfig.",
  snippets: esp32,
};
export const TOOLS: Tool[] = [
  MOSQUITTO,
  {
    name: "Python",
    supports: any,
    setup: "Run pip install paho-mqtt, and then python hello.py.",
    snippets: python,
  },
  {
    name: "MQTT.js",
    supports: any,
    setup: "Run npm install mqtt, and then node hello.mjs.",
    snippets: javascript,
  },
  ESP32,
];
