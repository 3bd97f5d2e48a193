"""The tensor subclass: its pattern, its entries, its gradients, and the way from a call to its rule."""

from sparse_dispatch._core import dispatch, gradients  # noqa: F401  (they complete the modules below them)
