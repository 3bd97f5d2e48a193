"""Optimizers that take dense, sparse-gradient and sparse parameters together.

They take the arguments of their twins in `torch.optim`, and exchange state dicts with them. A row that has no
gradient in a step is left alone, and so is its state: it gets no momentum and no weight decay.
"""

from sparse_dispatch.optim._adagrad import Adagrad, RowwiseAdagrad
from sparse_dispatch.optim._adam import Adam, AdamW
from sparse_dispatch.optim._sgd import SGD

SparseAdam = Adam

__all__ = ["SGD", "Adagrad", "Adam", "AdamW", "RowwiseAdagrad", "SparseAdam"]

for _kind in (SGD, Adagrad, Adam, AdamW, RowwiseAdagrad):
    _kind.__module__ = __name__  # what a pickle names
