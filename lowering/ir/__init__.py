"""The one expression graph from which all fused kernels are generated, and its kinds of programs."""
