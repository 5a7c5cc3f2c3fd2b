"""The store's operations as CUDA kernels, which NVRTC compiles on first use."""
