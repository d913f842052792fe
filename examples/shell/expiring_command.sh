#!/usr/bin/env bash
# Two commands wait for a device that is offline. One expires before the device is back.
# shellcheck source=common.sh
source "$(dirname "$0")/common.sh"

send() {
  pub sender -t "$tag/commands" -m "$1" -D publish message-expiry-interval "$2"
  echo "sent '$1', good for $2 s"
}

sub device -t "$tag/commands" -c -x 60 -E
echo "the device is offline"

send "unlock the door" 1
send "report the battery" 60

sleep 2

sub device -t "$tag/commands" -c -x 60 -C 1 -F "the device is back and got '%p', with %E s left"

sub device -t "$tag/commands" -E # A clean start ends the session.
