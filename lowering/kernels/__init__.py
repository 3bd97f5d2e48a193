"""The kernels: `cpu`, `triton` and the plain-torch `reference`, each with the same entry points."""
