"""Primitives on plain tensors, their kernels, and the Inductor passes over them. Not a public API."""
