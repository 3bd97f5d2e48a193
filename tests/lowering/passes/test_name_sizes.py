import torch

from support import agree_compiled, compiled


def test_backward_knows_the_sizes_of_merged_sorts():
    a = torch.sparse_coo_tensor([[4, 1, 4, 0]], torch.randn(4, 4, dtype=torch.complex64), (6, 4))
    agree_compiled(lambda a: a * a + a, a)


def test_an_expanded_constant_whose_size_depends_on_the_data():
    def function(a):
        values = a.coalesce().values()
        return values.new_ones(()).expand(2 * values.size(0)) @ values.repeat(2)

    a = torch.sparse_coo_tensor([[4, 1, 4]], [1.0, 2.0, 4.0], (6,))
    assert compiled(function)(a) == 14
    assert torch._inductor.config.joint_graph_constant_folding
