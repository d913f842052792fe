#!/usr/bin/env bash
# A request says where to answer and how to label the answer. User properties travel both ways.
# shellcheck source=common.sh
source "$(dirname "$0")/common.sh"

exec 3< <(listen sensor -t "$tag/requests" -C 1 -F 'message: %R %D %P %p')
subscribed <&3

sensor() {
  request=$(received)
  read -r response_topic correlation_data user_property question <<<"$request"
  echo "sensor got '$question' with $user_property"
  pub sensor -t "$response_topic" -m 21.5 \
    -D publish correlation-data "$correlation_data" \
    -D publish user-property room kitchen
}
sensor <&3 &

# mosquitto_rr subscribes to the response topic (-e), and names it in the request.
timeout 10 mosquitto_rr "${broker[@]}" -i "$tag-caller" \
  -t "$tag/requests" -e "$tag/responses" -m 'temperature?' \
  -D publish correlation-data request-1 \
  -D publish user-property unit celsius \
  -F "caller got '%p' for %D with %P" || fail "No response through $host:$port"
wait $!
