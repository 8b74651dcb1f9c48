#!/usr/bin/env bash
# ./spark-submit.sh [spark-submit options] jobs/fit.py --data ... --label ... --out ...
# docs/clusters.md says what it adds to them.
set -euo pipefail
root=$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")
[ -x "$root/.venv/bin/leaffold" ] || make -s -C "$root" setup
"$root/scripts/ensure-java.sh"
exec "$root/.venv/bin/python" "$root/scripts/submit.py" "$@"
