#!/usr/bin/env bash
# A wall panel subscribes to chat, alarms and configuration, each with the option that suits it.
# mosquitto_sub 2.0 has no flag for two of them. A command cannot both publish and subscribe either,
# so the panel is one session that several commands resume in turn.
# shellcheck source=common.sh
source "$(dirname "$0")/common.sh"

panel() {
  timeout 10 weirmq "$1" "${broker[@]}" -i "$tag-panel" -c -x 60 "${@:2}" || fail "weirmq $1 failed"
}

# Retained messages expire here, so that an interrupted run leaves none for long.
retained=(-r -D publish message-expiry-interval 60)

pub office -t "$tag/alarm" -m "old smoke" "${retained[@]}"

panel sub -E -t "$tag/chat" --no-local              # No echo of its own messages.
panel sub -E -t "$tag/alarm" --retain-handling 2    # No alarm from before it subscribed.
panel sub -E -t "$tag/config" --retain-as-published # Live messages keep their retain flag.

panel pub -t "$tag/chat" -m "hello from the panel"
pub office -t "$tag/chat" -m "hello from the office"
pub office -t "$tag/alarm" -m "new smoke" "${retained[@]}"
pub office -t "$tag/config" -m "brightness 70" "${retained[@]}"

# Collect what the session holds. mosquitto_sub insists on a filter, so it gets an unused one.
sub panel -c -x 60 -t "$tag/unused" -C 3 -F "%t: '%p', retain flag %r" | sed "s|^$tag/||"

# A clean start ends the session, and an empty message clears the retained one.
pub panel -t "$tag/alarm" -r -n
pub panel -t "$tag/config" -r -n
