"""The store on a CPU. Its kernels are Python functions that emit LLVM IR, which llvmlite compiles once."""
