"""The grouping of ids on a GPU, where a long list is sorted only if it has changed.

Note [The device decides]
The host may not wait to learn whether indices are as they were, and a replayed CUDA graph has no host at
all. So a GPU checks and copies the indices on each use, and keeps nothing but the one costly thing, the sort.

A Memo holds ids and their grouping, and is never written again, so graphs and streams can share it. The host
only guesses which memo fits. The device compares the ids, and then either copies the memo's grouping or sorts
afresh. A wrong guess costs time, and never gives a wrong number.
"""

from dataclasses import dataclass

from torch import Tensor

from sparse_dispatch.lowering.dtypes import index_dtype
from sparse_dispatch.lowering.kernels import streams
from sparse_dispatch.lowering.kernels.hints import Hints
from sparse_dispatch.lowering.kernels.indices import offsets_of, sort_keys
from sparse_dispatch.lowering.kernels.select import kernels_on

LEAST_REMEMBERED = 1 << 20  # ids; fewer are sorted with fewer launches than it takes to skip a sort
_MOST_MEMOS, _MOST_GUESSES, _MOST_IN_GRAPHS = 64, 4, 64
_MOST_USES = 256  # the host never hears that a guess was wrong, so it takes each memo anew now and then


@dataclass(eq=False)
class Memo:
    ids: Tensor
    offsets: Tensor
    order: Tensor
    uses: int = 0

    def could_be(self, ids: Tensor, size: int) -> bool:
        return (self.ids.shape, self.ids.device, len(self.offsets)) == (ids.shape, ids.device, size + 1)


_memos = Hints[Memo](_MOST_MEMOS)
_in_graphs: set[Memo] = set()  # a graph holds their addresses, and nothing tells when it is gone


def _sorted(ids: Tensor, size: int) -> tuple[Tensor, Tensor]:
    ordered, order = sort_keys(ids, size)
    return offsets_of(ordered, size, index_dtype(len(ids))), order


def _guesses_for_a_graph(ids: Tensor, size: int, hinted: Memo | None) -> list[Memo]:
    """A graph is often captured on copies of the inputs that it was warmed up with."""
    alike = [hinted] if hinted else [memo for memo in _memos.newest_first() if memo.could_be(ids, size)]
    guesses = [m for m in alike[:_MOST_GUESSES] if m in _in_graphs or len(_in_graphs) < _MOST_IN_GRAPHS]
    _in_graphs.update(guesses)
    return guesses


def grouping_of(ids: Tensor, size: int, original: Tensor | None) -> tuple[Tensor, Tensor]:
    """The offsets and the order. `ids` is a checked copy of `original`."""
    if original is None or len(ids) < LEAST_REMEMBERED:
        return _sorted(ids, size)
    kind = size, streams.current_stream(ids.device)  # another stream might read a memo before it is written
    memo = _memos.get([original], kind)
    if streams.is_capturing(ids.device):
        guesses = _guesses_for_a_graph(ids, size, memo)
    elif memo is not None and memo.uses < _MOST_USES:
        memo.uses += 1
        guesses = [memo]
    else:
        grouping = _sorted(ids, size)
        _memos.put([original], kind, Memo(*streams.lasting_copies([ids, *grouping])))  # type: ignore[arg-type]
        return grouping
    if not guesses:
        return _sorted(ids, size)
    return kernels_on(ids.device).regroup(ids, size, guesses)  # type: ignore[no-any-return]
