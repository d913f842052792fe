#!/usr/bin/env bash
# Two workers share a subscription, and take turns at six jobs.
# shellcheck source=common.sh
source "$(dirname "$0")/common.sh"

exec 3< <(listen worker-a -t "\$share/workers/$tag/jobs" -C 3)
subscribed <&3
exec 4< <(listen worker-b -t "\$share/workers/$tag/jobs" -C 3)
subscribed <&4

for number in {1..6}; do
  pub dispatcher -t "$tag/jobs" -m "job $number"
done

for _ in 1 2 3; do received <&3; done | sed 's/^/worker A got /'
for _ in 1 2 3; do received <&4; done | sed 's/^/worker B got /'
