# vLLM's own image with the plugin. In a clone:
#   docker build -f deploy/Dockerfile -t oscar-kv .
# It starts as that image does, and without --kv-cache-dtype int2 it serves as that image does.
ARG VLLM_VERSION=0.35.0
FROM vllm/vllm-openai:v${VLLM_VERSION}

# --no-deps, because resolving PyTorch's requirements again would replace libraries that the image has chosen, such as NCCL.
# vLLM brings all else that oscar-kv needs, and the build fails if it does not.
RUN --mount=type=bind,target=/tmp/oscar-kv \
    uv pip install --system --no-cache --no-deps /tmp/oscar-kv accelerate threadpoolctl \
    && ! uv pip check --system 2>&1 | grep -E 'package `(oscar-kv|accelerate)`'
