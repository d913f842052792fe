#!/usr/bin/env bash
# A device asks for five commands at a time, and the broker holds the rest of a burst of 30.
# mosquitto_sub acknowledges at once, so this device is as slow as can be: it hangs, and is restarted.
# shellcheck source=common.sh
source "$(dirname "$0")/common.sh"

device=(device -t "$tag/commands" -c -D connect receive-maximum 5)

exec 3< <(listen "${device[@]}" -x 60)
pid=$!
subscribed <&3
trap 'kill -KILL "$pid"' EXIT
kill -STOP "$pid"

# Each command has a connection of its own, under one client id, as from a cron job.
for number in {1..30}; do
  pub sender -t "$tag/commands" -m "command $number"
done
echo "sent 30 commands before the device finished one"

kill -KILL "$pid"
trap - EXIT

# What the broker had sent to the hung device comes again with the DUP flag, which -d shows as d1.
sub "${device[@]}" -x 60 -C 30 -d | while read -r line; do
  case $line in
    *"received PUBLISH (d1"*) was="was unacknowledged" ;;
    *"received PUBLISH (d0"*) was="waited at the broker" ;;
    command*) echo "$line $was" ;;
  esac
done

sub device -t "$tag/commands" -E # A clean start ends the session.
