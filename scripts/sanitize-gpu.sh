#!/usr/bin/env bash
# Runs GPU tests of the kernels under NVIDIA's compute-sanitizer. Usage: scripts/sanitize-gpu.sh [TOOL ...]
set -euo pipefail
cd "$(dirname "$0")/.."
export PYTORCH_NO_CUDA_MEMORY_CACHING=1  # each tensor gets its own allocation, so a stray access is seen
[ $# -gt 0 ] || set -- memcheck racecheck synccheck
for tool; do
  # cuda-bindings probes the driver for functions at import, and each miss would count as an API error. On a busy
  # host the imports outlast the sanitizer's wait for a first CUDA call. It can hang in a child process, such as the
  # ldconfig that ctypes starts.
  compute-sanitizer --tool "$tool" --error-exitcode 1 --report-api-errors no --launch-timeout 0 \
    --target-processes application-only \
    --kernel-name 'regex=^(decode_(rotate|attend|combine|finish)|prefill_(attend|combine)|sparse_.*|write_(tokens|rings)|read_windows|probe)$' \
    "${PYTHON:-python}" -m pytest -q -m gpu tests/attention \
    -k "formats or ragged or around_the_windows or crops or soft_caps or several or drafts_leave or ampere \
      or many_segments or test_windows or operation_fused or test_wide or each_shape or empty_choice"
done
