"""Dense programs whose zeros the shapes count. The fuzzer of tests/fuzz/dense.py covers the rules."""

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from torch.utils.checkpoint import checkpoint

import sparse_dispatch as sd
from dense_programs import agrees, leaf, products_in
from fuzz.dense import check_dense, skipping_all


def lookup(ids, table):
    return F.one_hot(ids, len(table)).to(table.dtype) @ table


def by_scatter(scores):
    values, places = scores.topk(4)
    return torch.zeros_like(scores).scatter(-1, places, values.relu())


def by_assignment(scores):
    values, places = scores.flatten(0, 1).relu().topk(4)
    codes = torch.zeros_like(scores.flatten(0, 1))
    codes[torch.arange(len(codes))[:, None], places] = values
    return codes.view_as(scores)


def by_mask(scores):
    return scores * torch.zeros_like(scores).scatter_(-1, scores.topk(4).indices, 1.0)


def over_the_batch(scores):
    values, places = scores.flatten().topk(256)
    return torch.zeros_like(scores.flatten()).scatter(0, places, values).view_as(scores)


def autoencoder(select):
    return lambda x, encoder, decoder, bias: F.linear(select(F.linear(x, encoder)), decoder, bias)


def autoencoder_inputs():
    return leaf(4, 32, 128), leaf(2048, 128), leaf(128, 2048), leaf(128)


@pytest.mark.parametrize("select", [by_scatter, by_assignment, by_mask, over_the_batch])
def test_only_the_encoder_of_an_autoencoder_stays_dense(lowered, select):
    agrees(autoencoder(select), *autoencoder_inputs())
    assert [name for name in products_in(lowered).split() if "mm" in name] == ["mm"]


def gates_by_one_hot(logits):
    weights, chosen = logits.softmax(-1).topk(2)
    return (F.one_hot(chosen, logits.size(-1)) * weights[..., None]).sum(-2)


def gates_by_softmax(logits):
    kept, chosen = logits.topk(2)
    return torch.full_like(logits, -torch.inf).scatter(-1, chosen, kept).softmax(-1)


def by_einsum(out, logits):
    return torch.einsum("bted,bte->btd", out, gates_by_one_hot(logits))


def by_sum(out, logits):
    return (out * gates_by_softmax(logits)[..., None]).sum(2)


def by_gather(out, logits):
    weights, chosen = logits.topk(2)
    return (out.gather(2, chosen[..., None].expand(-1, -1, -1, out.size(-1))) * weights[..., None]).sum(2)


def experts(combine):
    def layer(x, logits, up, bias, down):
        gate, value = (torch.einsum("btd,edh->bteh", x, up) + bias).chunk(2, -1)
        return combine(torch.einsum("bteh,ehd->bted", F.silu(gate) * value, down), logits)

    return layer


def expert_inputs(tokens=128, width=64, dtype=torch.float64):
    shapes = (2, tokens, width), (2, tokens, 16), (16, width, 2 * width), (16, 2 * width), (16, width, width)
    return [(leaf(*shape, dtype=dtype) / 4).detach().requires_grad_() for shape in shapes]


@pytest.mark.parametrize("combine", [by_einsum, by_sum, by_gather])
def test_only_the_chosen_experts_are_computed(lowered, combine):
    agrees(experts(combine), *expert_inputs())
    names = products_in(lowered).split()
    assert (names.count("grouped_product"), names.count("grouped_outer"), names.count("bmm")) == (4, 2, 0)


def test_experts_on_repeated_tokens_with_interleaved_gates(lowered):
    def layer(x, logits, up, bias, down):
        both = torch.bmm(x[0].repeat(16, 1).view(16, -1, 64), up) + bias[:, None]
        out = torch.bmm(F.gelu(both[..., ::2]) * both[..., 1::2], down)
        return (out * gates_by_softmax(logits[0]).T[..., None]).sum(0)

    agrees(layer, *expert_inputs(256))
    assert "mm" not in products_in(lowered)


@pytest.mark.parametrize(
    "encode", [lambda ids: torch.eye(2048)[ids], lambda ids: F.one_hot(ids, 2048).float().mean(1)]
)
def test_other_lookups(lowered, encode):
    agrees(lambda ids, w: encode(ids).double() @ w, torch.randint(2048, (256, 4)), leaf(2048, 64))
    assert "mm" not in products_in(lowered)


def test_a_dispatch_tensor_is_never_made(lowered):
    def layer(x, logits, weights):
        weight, expert = logits.softmax(-1).max(-1)
        chosen = F.one_hot(expert, 8)
        slot = chosen.cumsum(0).gather(1, expert[:, None])[:, 0] - 1
        slots = F.one_hot(slot.clamp(max=59), 60) * (slot < 60)[:, None]  # some tokens find no room
        dispatch = chosen.double()[:, :, None] * slots.double()[:, None]
        out = F.silu(torch.einsum("tec,td->ecd", dispatch, x) @ weights)
        return torch.einsum("tec,ecd->td", dispatch * weight[:, None, None], out)

    agrees(layer, leaf(512, 64), leaf(512, 8), leaf(8, 64, 64))
    assert (
        max(x.numel() for node in lowered.nodes if torch.is_tensor(x := node.meta.get("val"))) < 512 * 8 * 60
    )


def test_changing_sizes_checkpoints_and_half_precision(lowered):
    compiled = sd.compile(lambda *x: checkpoint(lookup, *x, use_reentrant=False), dynamic=True)
    for shape in (8, 61), (3, 50):
        agrees(lookup, torch.randint(2048, shape), leaf(2048, 64, dtype=torch.bfloat16), compiled=compiled)
    assert len(lowered.graphs) == 1 and products_in(lowered) == "segment_reduce"


@pytest.mark.parametrize("bad", [-1, 2048])
def test_a_bad_index_is_still_an_error(lowered, bad):
    compiled = sd.compile(lambda ids, v, w: torch.zeros(256, 2048).scatter_add(1, ids, v) @ w)
    ids = torch.randint(2048, (256, 2))
    ids[5, 1] = bad
    with pytest.raises(IndexError, match=f"scatter_add: id {bad} .* out of range"):
        compiled(ids, torch.ones(256, 2), torch.ones(2048, 64))


def test_other_programs_are_left_as_they_are(lowered):
    def classifier(x, w, labels, table):
        logits = (x + lookup(labels % 3, table)) @ w
        return F.cross_entropy(logits, labels) + (F.one_hot(labels, 500) * logits.log_softmax(-1)).mean()

    agrees(classifier, leaf(256, 64), leaf(64, 500), torch.randint(500, (256,)), leaf(3, 64))
    assert lowered.before == lowered.after


def test_the_option_brings_back_the_nan_of_a_skipped_row(fresh_compiler):
    ids, table = torch.ones(512, dtype=torch.int64), torch.ones(2048, 64)
    table[0] = torch.nan
    assert sd.compile(lookup)(ids, table).eq(1).all()
    assert sd.compile(lookup, options={"skip_zeros": False})(ids, table).isnan().all()
    with pytest.raises(Exception, match="skip_zeros must be True or False, not 'no'"):
        sd.compile(lookup, options={"skip_zeros": "no"})(ids, table)


def test_on_a_gpu(lowered, gpu):
    inputs = [x.detach().to(gpu).requires_grad_() for x in expert_inputs(3, 4, torch.float32)]
    with skipping_all():
        agrees(experts(by_einsum), *inputs)
    assert "grouped_product" in products_in(lowered)
    assert not any(torch.Tag.cudagraph_unsafe in getattr(node.target, "tags", ()) for node in lowered.nodes)


def test_explain_lists_what_is_skipped_and_what_is_not(fresh_compiler):
    def two(ids, large, small):
        return lookup(ids, large) + lookup(ids % 2, small)

    report = sd.explain(two, torch.arange(512), torch.ones(2048, 64), torch.ones(2, 64))
    lines = [f"{choice['chosen']}: {choice['remark']}" for choice in report.to_dict()["choices"]]
    assert_expected_inline(
        "\n".join(lines),
        """\
skipped: at most 0.049% of an operand is not zero
computed: at most 50% of an operand is not zero""",
    )
    assert "zeros: skipped" in str(report)


@pytest.mark.parametrize("seed", range(24))
def test_random_dense_programs(seed):
    check_dense("lowered" if seed % 4 else "eager", seed)


def test_a_size_that_is_one_only_by_a_guard():
    check_dense("eager", 2013)


def test_a_read_stays_after_the_scatter_that_it_depends_on():
    check_dense("compiled", 3010)
