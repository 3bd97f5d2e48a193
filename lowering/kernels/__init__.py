"""The kernels: `cpu`, `triton` and the plain-torch `reference`, each with one module for a primitive."""
