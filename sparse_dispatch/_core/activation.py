"""Tells `_patches`, which lies above the code that makes tensors, when a program begins to need it."""

from collections.abc import Callable


class Signal:
    def __init__(self) -> None:
        self.listeners: list[Callable[[], None]] = []

    def __call__(self) -> None:
        for listener in self.listeners:
            listener()


first_use = Signal()  # something is wrapped, loaded or compiled
first_shard = Signal()  # a table is sharded, or FSDP2 takes a model with a sparse parameter
