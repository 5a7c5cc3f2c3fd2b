"""The store on a CPU. Its kernels are Python functions that write LLVM code, which llvmlite compiles once."""
