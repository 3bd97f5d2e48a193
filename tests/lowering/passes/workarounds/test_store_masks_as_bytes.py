import torch
from torch._inductor.utils import run_and_get_code

from support import agree, compiled

IDS = torch.randint(9, (2, 40), generator=torch.Generator().manual_seed(0))


def passed(x):
    return torch.zeros_like(x).index_add(0, IDS[1], x[IDS[0]])


def test_a_saved_mask_and_a_returned_one(fresh_compiler):
    def layer(x, w):
        return passed((x @ w).relu()) * 2

    _, (forward, _) = run_and_get_code(
        agree, compiled(layer), torch.randn(9, 4), torch.randn(4, 19), oracle=layer
    )
    assert "uint8_t*" in forward and "bool*" not in forward

    x = torch.randn(9, 19).index_fill(1, torch.tensor([3]), torch.nan)
    assert torch.equal(compiled(lambda x: (passed(x), x > 0))(x)[1], x > 0)
