#!/usr/bin/env bash
# Builds an environment in which the real SGLang runs on a CPU, for the tests marked `sglang`.
#   scripts/sglang-cpu-env.sh [FOLDER]      default: .venv-sglang; $PYTHON picks the interpreter
# A second run does nothing until this script or pyproject.toml changes.
source "$(dirname "$0")/engine-env.sh" sglang "$@"

install torch==2.13.0
# SGLang's own requirements bring gigabytes of CUDA libraries. These are the ones that it imports on a CPU.
install --editable "$root" torch==2.13.0 transformers==5.19.0 openai==2.8.0 compressed-tensors==0.18.0 \
  apache-tvm-ffi==0.1.11 'pillow<13' 'meteorjson<4' aiohttp blake3 dill einops fastapi gguf jsonschema msgspec \
  partial_json_parser prometheus-client psutil pybase64 python-multipart pyzmq requests sentencepiece setproctitle \
  soundfile triton uvicorn uvloop xxhash
install --no-deps sglang==1.0.1 torchvision==0.28.0 xgrammar==0.2.9
# For disaggregation. Mooncake also needs the system's libibverbs, libnuma and libcurl.
install mooncake-transfer-engine-non-cuda==0.3.13.post1 sglang-router==0.3.2

# On a CPU without AMX, SGLang imports one vLLM kernel that it then does not call.
mkdir -p "$site/vllm"
echo 'rotary_embedding = None' >"$site/vllm/_custom_ops.py"
finish
