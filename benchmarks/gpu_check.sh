#!/bin/sh
# Every GPU test, then the benchmarks, within ten minutes and without the network.
set -eu
cd "$(dirname "$0")/.."
export HF_HUB_OFFLINE=1
python=${PYTHON:-python3}
output=${OUT:-runs}/gpu-check-$(date +%Y%m%d-%H%M%S)
started=$(date +%s)

# Runs a command until $1 seconds after the start. An interrupted one still reports what it did.
run_until() {
  left=$((started + $1 - $(date +%s)))
  shift
  timeout --signal=INT --kill-after=20 $((left > 1 ? left : 1)) "$@" &
  trap 'kill -INT $!; wait; exit 130' INT
  wait $!
}

"$python" -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "torch sees no GPU")'
if [ ! -e .venv/.installed ]; then
  # pip would need the network, so the libraries are built in place.
  cmake -S . -B build/in-place --log-level=WARNING
  cmake --build build/in-place --parallel
  cmake --install build/in-place --prefix .
fi

status=0
run_until 360 "$python" -m pytest -q -m gpu || status=$?
run_until 575 "$python" -m minbert_fast.bench quick "" "$output" || status=$?
if [ $status = 124 ]; then echo "gpu-check: out of time, so not everything ran" >&2; fi
exit $status
