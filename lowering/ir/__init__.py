"""The small programs from which kernels are generated."""
