#!/usr/bin/env bash
# Runs the tests once per file in scripts/versions, each in a separate environment.
#   [VERSIONS="spark-3.5 newest"] scripts/test-versions.sh [pytest arguments]
set -uo pipefail
cd "$(dirname "$0")/.."
unset PYSPARK_PYTHON PYSPARK_DRIVER_PYTHON SPARK_HOME
environments=${ENVIRONMENTS:-build/versions}

# uv looks for each Python on the PATH, where pyenv shows only the selected one.
if command -v pyenv >/dev/null; then
  for directory in "$(pyenv root)"/versions/3.*/bin; do PATH=$PATH:$directory; done
fi

failed=
for name in ${VERSIONS:-$(basename -s .txt scripts/versions/*.txt)}; do
  echo "== $name"
  pins=scripts/versions/$name.txt
  python=$environments/$name/bin/python
  .venv/bin/uv venv --quiet --allow-existing --python "$(sed -n 's/^# python //p' "$pins")" "$environments/$name" &&
    .venv/bin/uv pip install --quiet --upgrade --python "$python" --requirement "$pins" --editable '.[spark]' chispa psutil pytest pytest-xdist &&
    "$python" -m pytest --numprocesses 2 --dist loadfile "$@" || failed+=" $name"
done
[ -z "$failed" ] || { echo "Failed:$failed" >&2; exit 1; }
