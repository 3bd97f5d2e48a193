"""What was learnt about index tensors, found again without reading them. It may be out of date."""

import weakref
from collections.abc import Hashable, Sequence
from typing import Generic, NamedTuple, TypeVar

from torch import Tensor

from sparse_dispatch.lowering.torch_internals import version_of

T = TypeVar("T")


class Hint(NamedTuple, Generic[T]):
    value: T
    versions: Sequence[int | None]
    storages: Sequence[object]


class Hints(Generic[T]):
    """A hint goes when the memory of one of its tensors does, or when `most` newer ones have come."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._hints: dict[Hashable, Hint[T]] = {}

    @staticmethod
    def _key(tensors: Sequence[Tensor], kind: Hashable) -> Hashable:
        return kind, *((t.device, t.data_ptr(), t.dtype, t.shape, t.stride()) for t in tensors)

    def get(self, tensors: Sequence[Tensor], kind: Hashable, any_version: bool = False) -> T | None:
        hint = self._hints.get(self._key(tensors, kind))
        is_current = hint is not None and (any_version or hint.versions == list(map(version_of, tensors)))
        return hint.value if hint is not None and is_current else None

    def put(self, tensors: Sequence[Tensor], kind: Hashable, value: T) -> None:
        key, forget = self._key(tensors, kind), self._hints.pop
        storages = [weakref.ref(t.untyped_storage(), lambda _: forget(key, None)) for t in tensors]
        forget(key, None)
        self._hints[key] = Hint(value, list(map(version_of, tensors)), storages)
        for old in list(self._hints)[: -self._most]:
            forget(old, None)

    def newest_first(self) -> list[T]:
        return [hint.value for hint in list(self._hints.values())[::-1]]
