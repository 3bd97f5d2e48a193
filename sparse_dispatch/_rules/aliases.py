"""What a result shares with its operand, for the rules whose results are neither new nor always views."""

from typing import Any

import torch
from torch import Tensor

from sparse_dispatch._core.layout import NAMES
from sparse_dispatch._core.registry import ALIASING, implements
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch._core.views import Step, as_view, share_memory
from sparse_dispatch._rules.shapes import Reshape

_SELECTIONS = """
    __getitem__ select narrow index_select diagonal linalg_diagonal diag split split_with_sizes chunk
    tensor_split vsplit hsplit dsplit unbind expand expand_as broadcast_to
""".split()  # noqa: SIM905
_CONVERSIONS = [
    "to_sparse",
    "_to_sparse",
    *(f"{_}to_sparse_{name}" for name in NAMES.values() for _ in ("", "_")),
]


def _shares_values(result: Any, source: SparseTensor) -> bool:
    """Without being known as the source or as a view of it."""
    return (
        isinstance(result, SparseTensor)
        and result._contents.root is not source._contents.root
        and share_memory(result._stored, source._stored)
    )


@implements(*_SELECTIONS, table=ALIASING)
def selection(result: Any, source: SparseTensor) -> Any:
    if _shares_values(result, source):  # a[...] and a[:] select nothing
        return as_view(result, source, Reshape(source.shape, result.shape))
    for part in result if isinstance(result, tuple) else (result,):
        if isinstance(part, SparseTensor) and part._contents.root is not source._contents.root:
            part._contents.root.is_selection = True
    return result


@implements(*_CONVERSIONS, "sparse_mask", table=ALIASING)
def copy(result: Tensor, source: SparseTensor) -> Tensor:
    """Whether these could share their values depends on the order of the entries, which a write must not."""
    return result.clone() if _shares_values(result, source) else result


@implements("conj", "conj_physical", "resolve_conj", "resolve_neg", "positive", "dropout", table=ALIASING)
def itself(result: Tensor, source: SparseTensor) -> Tensor:
    """As for a dense tensor, where they have nothing to do."""
    return source if _shares_values(result, source) else result


class _Component(Step):
    def __init__(self, name: str) -> None:
        self.name = name

    def apply(self, a: SparseTensor) -> Tensor:
        part: Tensor = getattr(a, self.name)
        return part

    def undo(self, a: SparseTensor) -> Tensor:
        raise NotImplementedError(
            f"{self.name}: a write to one part of a complex tensor can change neither its pattern nor its "
            "gradient; write to the tensor itself"
        )


def _register_component(name: str) -> None:
    @implements(name, f"{name}.__get__", table=ALIASING)
    def component(result: Tensor, source: SparseTensor) -> Any:
        return as_view(result, source, _Component(name)) if source.is_complex() else source


_register_component("real")
_register_component("imag")


class _Pairs(Step):
    """Between complex numbers and pairs of real ones."""

    def apply(self, a: SparseTensor) -> Tensor:
        return torch.view_as_real(a) if a.is_complex() else torch.view_as_complex(a)

    undo = apply


@implements("view_as_real", "view_as_complex", table=ALIASING)
def pairs(result: Tensor, source: SparseTensor) -> Any:
    return as_view(result, source, _Pairs())
