"""Hugging Face's `save_pretrained` writes safetensors, which hold only dense tensors."""

import inspect
from typing import Any

from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch._patches.after_import import after_import
from sparse_dispatch._patches.manifest import PRETRAINED
from sparse_dispatch._patches.patching import Function, calling, patch, wrapping


def _save(stock: Function, model: Any, *args: Any, **kwargs: Any) -> Any:
    if not any(isinstance(x, SparseTensor) for x in (*model.parameters(), *model.buffers())):
        return stock(model, *args, **kwargs)
    call = inspect.signature(stock).bind(model, *args, **kwargs)
    state = dict(call.arguments.get("state_dict") or model.state_dict())
    sparse = {name: x for name, x in state.items() if isinstance(x, SparseTensor)}
    # One copy for the weights that are tied, which is how it knows them.
    copies = {x._contents: x.detach().to_dense().contiguous() for x in sparse.values()}
    call.arguments["state_dict"] = state | {name: copies[x._contents] for name, x in sparse.items()}
    return stock(*call.args, **call.kwargs)


def install() -> None:
    after_import(
        "transformers.modeling_utils",
        lambda _: patch(PRETRAINED, lambda: wrapping(PRETRAINED, calling, save_pretrained=_save)),
    )
