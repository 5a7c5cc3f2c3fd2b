"""A platform plugin: the official CUDA wheel's GPU model runner on a CPU, with Triton's interpreter."""

import os


def detect():
    if version := os.environ.get("TEST_VLLM_VERSION"):
        import vllm

        vllm.__version__ = version
    return "on_cpu.platform.Platform"
