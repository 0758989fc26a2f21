#!/bin/sh
# Unpacks what bench/gpu/pack.mjs packed, and runs bench/gpu/report.mjs with these arguments. It needs tar and xz, and
# 12 GB in TMPDIR for the models.
set -eu
here=$(cd "$(dirname "$0")" && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
for archive in "$here"/*.tar.xz; do tar -xJf "$archive" -C "$work"; done
export LD_LIBRARY_PATH="$work/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}" PLANRUN_CACHE="$work/cache"
"$work/bin/node" "$work/bench/gpu/report.mjs" "$@"
