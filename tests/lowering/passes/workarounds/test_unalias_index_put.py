import torch
from expecttest import assert_expected_inline
from torch.fx.experimental.proxy_tensor import make_fx

from lowered import listing
from sparse_dispatch.lowering.passes.workarounds.unalias_index_put import unalias_index_put
from support import agree_compiled


def test_only_a_target_that_is_read_too_is_copied():
    def function(z, ids):
        return z.index_put([z.view(-1)], ids), z.index_put([ids], z), z.index_put([ids], ids)

    graph = make_fx(function, tracing_mode="fake")(torch.arange(2), torch.arange(2)).graph
    unalias_index_put(graph)
    assert_expected_inline(
        listing(graph),
        """\
view = aten.view(z_1, [-1])
clone_default = aten.clone(z_1)
index_put = aten.index_put(clone_default, [view], ids_1)
clone_default_1 = aten.clone(z_1)
index_put_1 = aten.index_put(clone_default_1, [ids_1], z_1)
index_put_2 = aten.index_put(z_1, [ids_1], ids_1)
return (index_put, index_put_1, index_put_2)""",
    )


def test_the_least_of_one_entry():
    agree_compiled(lambda a: a.amin(0), torch.sparse_coo_tensor([[1]], [-2.0], (3,)))
