import copy
import importlib.util
import os

import pytest
import torch
from torch import nn

import sparse_dispatch as sd
from ranks import assert_same_bits, bytes_written, counts_bytes, on_ranks
from support import close, compiled, dense_twin

pytestmark = pytest.mark.skipif(importlib.util.find_spec("deepspeed") is None, reason="needs DeepSpeed")

ROWS, CLIP = 20_000, 0.05


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.bags = nn.Embedding(ROWS, 8, sparse=True), nn.EmbeddingBag(ROWS, 8, sparse=True)
        self.head = nn.Linear(8, 1)

    def forward(self, ids, with_bags=True):
        h = self.words(ids[:, 0])
        return (self.head(h + self.bags(ids) if with_bags else h) - 3).square().mean()


def engine_of(model, make=sd.optim.SGD, **config):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would be compiled; gloo does its work
    config |= {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": CLIP,
    }
    return deepspeed.initialize(model=model, optimizer=make(model.parameters(), lr=4.0), config=config)[0]


def train_beside(engine, model, rank, size, skips, twin=None):
    twin, dtype = twin or dense_twin(model), model.head.weight.dtype
    start, optimizer = copy.deepcopy(twin), torch.optim.SGD(twin.parameters(), lr=4.0)
    for _ in range(2):
        for ids in torch.randint(12, (2, size, 4, 3)):
            engine.backward(engine(ids[rank], not (skips and rank)))
            assert sd.is_sparse(model.words.weight.grad)
            engine.step()
            (sum(twin(ids[r], not (skips and r)) for r in range(size)) / size / 2).backward()
        assert nn.utils.clip_grad_norm_(twin.parameters(), CLIP) > 10 * CLIP
        optimizer.step()
        optimizer.zero_grad()
    for p, q in zip(model.parameters(), twin.parameters(), strict=True):
        close(p[:12], q[:12], dtype)
    for name in ("words.weight", "bags.weight"):  # rounding to bfloat16 could hide small steps above
        p, q, first = (module.get_parameter(name) for module in (model, twin, start))
        assert (p - first).norm().item() == pytest.approx((q - first).norm().item(), rel=0.25)
    assert_same_bits(*model.parameters())

    def two_steps():
        for x in torch.randint(ROWS, (2, 4, 3)):
            engine.backward(engine(x))
            engine.step()

    assert bytes_written(two_steps) < ROWS


@counts_bytes
@on_ranks(2)
def test_deepspeed(rank, size):
    """One test, as importing DeepSpeed takes long. Here it comes after the first `wrap`."""
    os.environ |= {
        "DS_ACCELERATOR": "cpu",
        "LOCAL_RANK": str(rank),
        "RANK": str(rank),
        "WORLD_SIZE": str(size),
    }
    sd.wrap(Model())
    from deepspeed.accelerator import get_accelerator

    cases = [(sd.optim.SGD, {}), (torch.optim.SGD, {}), (sd.optim.SGD, {"bf16": {"enabled": True}})]
    if get_accelerator().is_fp16_supported():
        cases.append((torch.optim.SGD, {"fp16": {"enabled": True, "loss_scale": 128}}))
    for make, config in cases:
        model = sd.wrap(Model())
        with sd.strict():
            train_beside(engine_of(model, make, **config), model, rank, size, skips=make is sd.optim.SGD)

    model = Model()
    twin, model.words = dense_twin(model), compiled(model.words)
    train_beside(engine_of(model), model, rank, size, skips=False, twin=twin)

    for stage in (1, 2, 3):
        with pytest.raises(NotImplementedError, match=f"ZeRO stage {stage} .* words.weight; use stage 0"):
            engine_of(sd.wrap(Model()), torch.optim.Adam, zero_optimization={"stage": stage})
