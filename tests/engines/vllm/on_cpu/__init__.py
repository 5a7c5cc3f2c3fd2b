"""A platform plugin: the official CUDA wheel's GPU model runner on a CPU, with Triton's interpreter."""


def detect():
    return "on_cpu.platform.Platform"
