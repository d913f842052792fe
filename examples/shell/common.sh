# shellcheck shell=bash
# What the examples share: where the broker is, and the mosquitto clients pointed at it.
set -euo pipefail

host=${MQTT_HOST:-127.0.0.1}
port=${MQTT_PORT:-1883}
broker=(-h "$host" -p "$port" -V 5 -q 1)

# A sandbox is shared with other users, so topics and client ids start with a random tag.
tag=example-$(od -An -N6 -tx1 /dev/urandom | tr -d ' ')

fail() {
  echo "$1" >&2
  exit 1
}

# pub NAME FLAG... and sub NAME FLAG... connect with the client id TAG-NAME.
pub() {
  timeout 10 mosquitto_pub "${broker[@]}" -i "$tag-$1" "${@:2}" || fail "Cannot publish to $host:$port"
}

sub() {
  mosquitto_sub "${broker[@]}" -W 60 -i "$tag-$1" "${@:2}"
}

# A subscriber for the background. It describes each packet, and marks messages for `received`.
listen() {
  exec stdbuf -oL mosquitto_sub "${broker[@]}" -W 60 -d -F 'message: %p' -i "$tag-$1" "${@:2}"
}

# Reads the output of `listen` as far as its SUBACK.
subscribed() {
  local line
  while read -r line; do
    [[ $line != *"received SUBACK" ]] || return 0
  done
  fail "No SUBACK from $host:$port"
}

# Reads the output of `listen` as far as its next message, and prints that.
received() {
  local line
  while read -r line; do
    [[ $line != "message: "* ]] || { echo "${line#message: }" && return; }
  done
  fail "No message from $host:$port"
}

timeout 10 mosquitto_sub "${broker[@]}" -i "$tag-check" -t "$tag" -E || fail "Cannot connect to $host:$port"
