#!/usr/bin/env bash
# Usage: scripts/gpu_check.sh [FOLDER [STEP...]]
# The steps are tests, training, sanitizer, benchmark and rivals; by default all. Each has a limit of 9 minutes.
# It needs the package's dependencies, Triton and pytest, and no network or installation. $PYTHON names the interpreter.
set -u

out=$(realpath -m "${1:-gpu-results}")
all=(tests training sanitizer benchmark rivals)
steps=("${@:2}")
((${#steps[@]})) || steps=("${all[@]}")
for step in "${steps[@]}"; do
    [[ " ${all[*]} " == *" $step "* ]] || { echo "There is no step $step; choose from: ${all[*]}" >&2 && exit 2; }
done
python=${PYTHON:-python3}
cd "$(dirname "$0")/.." || exit
export PYTHONPATH="$PWD:$PWD/python${PYTHONPATH:+:$PYTHONPATH}"
unset TRITON_INTERPRET
pytest=(env PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 OMP_NUM_THREADS=1 "$python" -m pytest -q -rfEs -p no:cacheprovider)
kernels=tests/kernels/triton
names=() processes=() failed=() skipped=()

say() { echo "$*" | tee -a "$out/summary.txt"; }

# start NAME COMMAND...: runs it in the background, for what is left of the step's time, with NAME.txt as its log.
# An interrupt lets pytest list what has failed so far.
start() {
    local left=$((deadline - SECONDS))
    timeout --signal=INT --kill-after=15 "$((left > 0 ? left : 1))" "${@:2}" > "$out/$1.txt" 2>&1 &
    names+=("$1") processes+=($!)
}

# Waits for all that was started. A kernel that fell back to its reference has failed, even if the results were right.
finish() {
    local index status verdict
    for index in "${!names[@]}"; do
        wait "${processes[index]}"
        status=$?
        case $status in
            0) verdict=passed ;;
            124 | 137) verdict="FAILED: out of time" ;;
            *) verdict="FAILED: exit status $status" ;;
        esac
        if grep -q "KernelWarning:" "$out/${names[index]}.txt"; then verdict="FAILED: a kernel failed its check"; fi
        [[ $verdict == passed ]] || failed+=("${names[index]}")
        say "${names[index]}: $verdict (at $SECONDS s)"
        grep -E "^SKIPPED|skipped: " "$out/${names[index]}.txt" | sed 's/^/    /' >> "$out/summary.txt"
    done
    names=() processes=()
}

# deal NAME FILE...: nearly all the tests' time goes on compiling kernels, so they go to a process for each core.
deal() {
    local tests shares share index own
    start "$1-collected" "${pytest[@]}" --collect-only "${@:2}"
    finish
    mapfile -t tests < <(grep '^tests/.*::' "$out/$1-collected.txt")
    shares=$(env -u OMP_NUM_THREADS nproc)
    ((shares <= 12)) || shares=12
    for ((share = 0; share < shares && share < ${#tests[@]}; share++)); do
        own=()
        for ((index = share; index < ${#tests[@]}; index += shares)); do own+=("${tests[index]}"); done
        start "$1-$share" "${pytest[@]}" "${own[@]}"
    done
    finish
}

step_tests() {
    local files=("$kernels"/test_{gpu,orders,faults,verdicts,merging}.py tests/kernels/test_{transforms,compile,capture}.py)
    deal tests "${files[@]}" tests/meta/data/test_source.py tests/meta/learners/test_on_gpu.py
    start tests-large "${pytest[@]}" -m slow "${files[@]}"
}

step_training() { deal training tests/meta/training/test_on_device.py; }

# Without torch's caching allocator, each tensor is an allocation whose bounds the sanitizer knows.
step_sanitizer() {
    local sanitizer tool
    if ! sanitizer=$(command -v compute-sanitizer || command -v "${CUDA_HOME:-/usr/local/cuda}/bin/compute-sanitizer"); then
        skipped+=(sanitizer)
        say "sanitizer: skipped, as compute-sanitizer is not installed"
        return
    fi
    for tool in memcheck racecheck; do
        start "$tool" env PYTORCH_NO_CUDA_MEMORY_CACHING=1 "$sanitizer" --tool "$tool" --error-exitcode 9 \
            --target-processes all "${pytest[@]}" "$kernels"/test_{orders,merging}.py -m "" -k "random_shapes or blocks or merged"
    done
}

step_benchmark() { start benchmark "$python" -m bench --device cuda --quick --out "$out/bench"; }

step_rivals() { start rivals "$python" -m bench.rivals --device cuda --seconds 0.5 mlp conv4 transformer; }

mkdir -p "$out" && : > "$out/summary.txt" || exit
deadline=$((SECONDS + 120))
start machine "$python" -c '
import sys, pytest, torch, dcn_kernels as dk, dcn_meta.cli, dcn_meta.training.trainer
triton = dk.backend_info()["triton"]
if not triton.startswith("available"):
    sys.exit(f"The Triton backend is {triton}")
print(f"torch {torch.__version__}, CUDA {torch.version.cuda}; {triton}")'
finish
say "$(tail -n 1 "$out/machine.txt")"
((${#failed[@]})) && steps=()

for step in "${steps[@]}"; do
    deadline=$((SECONDS + 540))
    "step_$step"
    finish
done
for step in "${all[@]}"; do [[ " ${steps[*]} " == *" $step "* ]] || skipped+=("$step"); done
verdict=PASSED
((${#failed[@]})) && verdict="FAILED: ${failed[*]}"
say "$verdict${skipped:+; not run: ${skipped[*]}}. The logs are in $out"
((${#failed[@]} == 0))
