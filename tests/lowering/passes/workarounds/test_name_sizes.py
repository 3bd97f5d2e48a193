import torch

from support import agree_compiled


def test_backward_knows_the_sizes_of_merged_sorts():
    a = torch.sparse_coo_tensor([[4, 1, 4, 0]], torch.randn(4, 4, dtype=torch.complex64), (6, 4))
    agree_compiled(lambda a: a * a + a, a)
