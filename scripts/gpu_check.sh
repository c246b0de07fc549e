#!/usr/bin/env bash
# Usage: scripts/gpu_check.sh [FOLDER]
# Runs the GPU tests, compute-sanitizer if it is installed, and the quick benchmark, in under 8 minutes.
# It needs only torch, Triton, numpy and pytest, and no network or installation. $PYTHON names the interpreter.
set -u

out=$(realpath -m "${1:-gpu-results}")
python=${PYTHON:-python3}
cd "$(dirname "$0")/.." || exit
export PYTHONPATH="$PWD:$PWD/python${PYTHONPATH:+:$PYTHONPATH}"
unset TRITON_INTERPRET
deadline=465

# A step gets its own limit in seconds, or what is left of the whole if that is less.
within() {
    local left=$((deadline - SECONDS)) limit=$1
    shift
    ((left > 0)) || return 124
    timeout --kill-after=5 "$((limit < left ? limit : left))" "$@"
}

failed=0
report() {
    case $2 in
        0) verdict=passed ;;
        124 | 137) verdict="FAILED: out of time" failed=1 ;;
        *) verdict="FAILED: exit status $2" failed=1 ;;
    esac
    echo "$1: $verdict (at $SECONDS s)" | tee -a "$out/summary.txt"
}

machine=$("$python" -c '
import sys, torch, dcn_kernels as dk
triton = dk.backend_info()["triton"]
if not triton.startswith("available"):
    sys.exit(f"The Triton backend is {triton}")
print(f"torch {torch.__version__}, CUDA {torch.version.cuda}; {triton}")') || exit
mkdir -p "$out" || exit
echo "$machine" | tee "$out/summary.txt"

pytest=(env PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 OMP_NUM_THREADS=1 "$python" -m pytest -q -p no:cacheprovider)
kernels=tests/kernels/triton
files=("$kernels"/test_{gpu,orders,faults,verdicts}.py tests/kernels/test_{transforms,compile,capture}.py)
"$python" -c "import dcn_meta.data" 2> /dev/null && files+=(tests/meta/data/test_source.py)

# Nearly all the tests' time goes on compiling kernels, so they are dealt out to a process for each core.
"${pytest[@]}" --collect-only -m "slow or not slow" "${files[@]}" > "$out/collected.txt"
report "collecting tests" $?
mapfile -t tests < <(grep '^tests/.*::' "$out/collected.txt")
shares=$(env -u OMP_NUM_THREADS nproc)
((shares <= 12)) || shares=12
processes=()
for ((share = 0; share < shares && share < ${#tests[@]}; share++)); do
    own=()
    for ((index = share; index < ${#tests[@]}; index += shares)); do own+=("${tests[index]}"); done
    within 200 "${pytest[@]}" -m "not slow" "${own[@]}" > "$out/tests-$share.txt" 2>&1 &
    processes+=($!)
done
for share in "${!processes[@]}"; do
    wait "${processes[share]}"
    report "tests-$share" $?
done
within 60 "${pytest[@]}" -m slow "${files[@]}" > "$out/tests-large.txt" 2>&1
report tests-large $?

# Without torch's caching allocator, each tensor is an allocation whose bounds the sanitizer knows.
sanitizer=$(command -v compute-sanitizer || command -v "${CUDA_HOME:-/usr/local/cuda}/bin/compute-sanitizer")
if [[ -n $sanitizer ]]; then
    processes=()
    tools=(memcheck racecheck)
    for tool in "${tools[@]}"; do
        PYTORCH_NO_CUDA_MEMORY_CACHING=1 within 75 "$sanitizer" --tool "$tool" --error-exitcode 9 \
            --target-processes all "${pytest[@]}" "$kernels/test_orders.py" -k "random_shapes or several_blocks" \
            > "$out/$tool.txt" 2>&1 &
        processes+=($!)
    done
    for index in "${!tools[@]}"; do
        wait "${processes[index]}"
        report "${tools[index]}" $?
    done
else
    echo "compute-sanitizer: skipped, as it is not installed" | tee -a "$out/summary.txt"
fi

within "$deadline" "$python" -m bench --device cuda --quick --out "$out/bench" > "$out/bench.txt" 2>&1
report benchmark $?
echo "Results are in $out"
exit "$failed"
