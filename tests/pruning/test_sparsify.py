import copy
import io
import pickle

import pytest
import torch
from expecttest import assert_expected_inline
from torch import nn
from torch.ao.pruning import WeightNormSparsifier
from torch.nn.utils import parametrizations, prune

import sparse_dispatch as sd
from lowered import without_inductor
from sparse_dispatch._pruning import formats, semi_structured
from support import BSC, BSR, CSC, CSR, close, dense64, message_of, stored_mask


class Conv1D(nn.Module):
    """Stores inputs x outputs, as GPT-2's layer does."""

    def __init__(self, nx, nf):
        super().__init__()
        self.nf, self.weight, self.bias = nf, nn.Parameter(torch.randn(nx, nf)), nn.Parameter(torch.randn(nf))

    def forward(self, x):
        return torch.addmm(self.bias, x.view(-1, x.size(-1)), self.weight).view(*x.shape[:-1], self.nf)


def network(layer=nn.Linear):
    return nn.Sequential(layer(32, 64), nn.Tanh(), layer(64, 16))


def random_mask(shape, zeros, block=(1, 1)):
    grid = shape[0] // block[0], shape[1] // block[1]
    kept = torch.randperm(grid[0] * grid[1]).view(grid) >= zeros * grid[0] * grid[1]
    return kept.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)


def pruned(way="zeros", zeros=0.8, block=(1, 1), layer=nn.Linear):
    model = network(layer)
    if way == "ao":
        sparsifier = WeightNormSparsifier(zeros, block)
        sparsifier.prepare(model, [{"tensor_fqn": f"{n}.weight"} for n in (0, 2)])
        sparsifier.step()
        return model
    for linear in model[::2]:
        prune.custom_from_mask(linear, "weight", random_mask(linear.weight.shape, zeros, block))
        if way == "zeros":
            prune.remove(linear, "weight")
    return model


def unpruned_twin(model, layer=nn.Linear):
    twin = network(layer).double()
    twin.load_state_dict(
        {f"{n}.{name}": getattr(model[n], name) for n in (0, 2) for name in ("weight", "bias")}
    )
    return twin


def sparsify(model):
    return sd.sparsify(model, report=False)


@pytest.mark.parametrize(
    ("layer", "block", "layout"),
    [(nn.Linear, (1, 1), CSR), (nn.Linear, (4, 8), BSR), (Conv1D, (1, 1), CSC), (Conv1D, (8, 4), BSC)],
    ids=["csr", "bsr", "csc", "bsc"],
)
@pytest.mark.parametrize("way", ["hooks", "ao", "zeros"])
def test_values_gradients_and_checkpoints(way, layer, block, layout):
    model, x = pruned(way, 0.8, block, layer), torch.randn(2, 3, 32)
    twin, parameters = unpruned_twin(model, layer), set(model.parameters())
    assert sparsify(model) is model and set(model.parameters()) == parameters
    assert type(model[0]) is layer and not prune.is_pruned(model) and not list(model.buffers())
    with sd.strict():
        close(model(x), twin(x.double()))
        model(x).square().sum().backward()
    twin(x.double()).square().sum().backward()
    for ours, theirs in zip(model[::2], twin[::2], strict=True):
        assert ours.weight.layout == layout and torch.equal(stored_mask(ours.weight), theirs.weight != 0)
        close(ours.weight.grad, theirs.weight.grad * (theirs.weight != 0))
    state = model.state_dict()
    assert all(type(x) is torch.Tensor and x.is_contiguous() for x in state.values())
    torch.testing.assert_close(state, twin.float().state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("zeros", [0.2, 0.8], ids=["dense", "sparse"])
@pytest.mark.parametrize("duplicate", [lambda x: x, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_training_follows_the_masked_model(zeros, duplicate):
    models = []
    for _ in range(2):
        torch.manual_seed(0)
        models.append(pruned("hooks", zeros))
        prune.l1_unstructured(models[-1][0], "bias", 0.5)
    models[0], x = duplicate(sparsify(models[0])), torch.randn(5, 32)
    for model in models:
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        for _ in range(3):
            optimizer.zero_grad()
            model(x).square().sum().backward()
            optimizer.step()
    with torch.no_grad():
        close(models[0](x), models[1](x))
    assert torch.equal(models[0].state_dict()["0.weight"] != 0, models[1][0].weight_mask != 0)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("layer", [nn.Linear, Conv1D])
def test_a_dense_checkpoint_brings_its_pattern(layer, assign):
    model, x = sparsify(pruned(block=(4, 4), layer=layer)), torch.randn(1, 32)
    for other in (pruned(zeros=0.6, layer=layer), pruned(block=(8, 8), layer=layer), network(layer)):
        weight = model[0].weight
        model.load_state_dict(other.state_dict(), assign=assign)
        assert (model[0].weight is weight) != assign and model[0].weight.requires_grad
        assert torch.equal(stored_mask(model[0].weight), other[0].weight != 0)
        with torch.no_grad():
            close(model(x), other.double()(x.double()))
    wrong = model.state_dict() | {"0.weight": torch.ones(3, 3)}
    assert "size mismatch for 0.weight" in message_of(RuntimeError, model.load_state_dict, wrong)


@pytest.mark.parametrize("blocksize", [None, (4, 4)], ids=str)
def test_any_wrapped_module_loads_a_dense_checkpoint(blocksize):
    layer, other = nn.Linear(32, 64), pruned(block=(4, 4))[0]
    layout = BSR if blocksize else CSC
    layer.weight = nn.Parameter(torch.eye(64, 32).to_sparse(layout=layout, blocksize=blocksize))
    sd.wrap(layer).load_state_dict(other.state_dict())
    assert layer.weight.layout == layout and torch.equal(stored_mask(layer.weight), other.weight != 0)
    close(layer.weight, other.weight)
    assert b"sparse_dispatch" not in pickle.dumps(sd.unwrap(layer))


def test_a_state_dict_needs_nothing_of_ours():
    torch.save(sparsify(pruned("hooks")).state_dict(), file := io.BytesIO())
    assert b"sparse_dispatch" not in file.getvalue()


def test_a_copy_of_a_parametrized_model_leaves_the_original_whole():
    model, x = pruned("ao"), torch.randn(3, 32)
    close(sparsify(copy.deepcopy(model))(x), model(x))


def test_a_second_call_chooses_again():
    model = sparsify(pruned("hooks", 0.2))
    prune.l1_unstructured(model[0], "weight", 0.9)
    expected = model[0].weight.detach()
    for _ in range(2):
        assert sparsify(model)[0].weight.layout == CSR
        close(model[0].weight, expected)
    model.load_state_dict(network().state_dict())
    assert type(sparsify(model)[0].weight) is nn.Parameter and not sd.is_sparse(model[0].weight)


@pytest.mark.parametrize("way", ["hooks", "zeros"])
def test_tied_layers_stay_tied(way):
    model, mask = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32)), random_mask((32, 32), 0.8)
    model[1].weight = model[0].weight
    for layer in model:
        prune.custom_from_mask(layer, "weight", mask)
        if way == "zeros":
            prune.remove(layer, "weight")
    expected = model(x := torch.randn(3, 32)).detach()
    state = sparsify(model).state_dict()
    assert state["0.weight"].data_ptr() == state["1.weight"].data_ptr()
    model.load_state_dict(state)
    assert model[0].weight is model[1].weight and sd.is_sparse(model[0].weight)
    close(model(x), expected)


def test_a_transformer_runs_without_a_fallback_and_moves_after_compiling(fresh_compiler):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 2).eval()
    last, x, padding = model.layers[1], torch.randn(2, 5, 32), torch.arange(5) > torch.tensor([[4], [2]])
    for layer in (last.linear1, last.linear2, last.self_attn.out_proj):
        prune.remove(prune.l1_unstructured(layer, "weight", 0.8), "weight")
    sparse = sparsify(copy.deepcopy(model))
    with torch.no_grad(), sd.strict(), without_inductor():
        expected = model.double()(x.double(), src_key_padding_mask=padding)[~padding]
        close(sparse(x, src_key_padding_mask=padding)[~padding], expected)
        close(sd.compile(sparse.layers[1], fullgraph=True)(x), last(x.double()))
        weight = sparse.layers[1].linear1.weight
        assert sparse.double().layers[1].linear1.weight is weight and weight.dtype == torch.float64
        close(weight, last.linear1.weight)


def test_inference_mode_leaves_a_model_trainable():
    model, other, x = pruned("hooks"), pruned(zeros=0.6), torch.randn(3, 32)
    with torch.inference_mode():
        sparsify(model).load_state_dict(other.state_dict())
        for _ in range(2):
            close(model(x), other(x))
            close(sparsify(copy.deepcopy(other))(x), other(x))
        expected = (hardly_pruned := pruned("hooks", 0.2))(x)
        close(sparsify(hardly_pruned)(x), expected)
    model(x).sum().backward()
    other(x).sum().backward()
    close(model[0].weight.grad, other[0].weight.grad * (other[0].weight != 0))


def test_the_report(capsys):
    model = nn.ModuleDict({name: nn.Linear(32, 32) for name in ("few", "fresh", "head", "own", "normed")})
    model["layers"] = nn.ModuleList([pruned(zeros=0.8), pruned(zeros=0.9)])
    model["blocks"], model["convolution"] = pruned(block=(16, 4), layer=Conv1D)[0], nn.Conv1d(4, 4, 3)
    model["table"], model["other"] = nn.Embedding(32, 32), nn.Embedding(32, 32)
    model.head.weight, model.own.weight = model.table.weight, model.other.weight
    model.table.weight.data *= random_mask((32, 32), 0.9)
    nn.init.zeros_(model.fresh.weight)
    parametrizations.weight_norm(model.normed)
    for name, share in [("few", 0.25), ("own", 0.9), ("convolution", 0.5)]:
        prune.l1_unstructured(model[name], "weight", share)
    table = dense64(model.other.weight)
    sd.sparsify(model)
    assert model.head.weight is model.table.weight and torch.equal(dense64(model.other.weight), table)
    assert_expected_inline(
        capsys.readouterr().out,
        """\
weight                 shape      zeros       format
few.weight             32 x 32    25%         dense: quicker below 45% zeros
fresh.weight           32 x 32    100%        dense: initialised with zeros, not pruned
head.weight            32 x 32    90%         dense: tied to table.weight
own.weight             32 x 32                unchanged: tied layers mask it differently
layers.*.*.weight (2)  64 x 32    80% to 90%  CSR
layers.*.*.weight (2)  16 x 64    80% to 90%  CSR
blocks.weight          32 x 64    81%         BSC, blocks of 16 x 4
convolution.weight     4 x 4 x 3  50%         dense: no linear layer is called with it
""",
    )


def test_two_of_four_goes_to_torch_where_it_has_the_kernels(monkeypatch, capsys):
    handed = []
    monkeypatch.setattr(semi_structured, "has_sparse_tensor_cores", lambda device: True)
    monkeypatch.setattr(formats, "thresholds_for", lambda weight: formats._GPU)
    monkeypatch.setattr(torch.sparse, "to_sparse_semi_structured", lambda x: handed.append(x) or x)
    model = nn.ModuleDict({name: nn.Linear(64, 64).half() for name in ("served", "trained", "uneven")})
    model["wide"] = nn.Linear(64, 64)
    for name, layer in model.eval().items():
        kept = random_mask((64, 64), 0.5) if name == "uneven" else torch.rand(64, 16, 4).argsort() < 2
        prune.custom_from_mask(layer, "weight", kept.view(64, 64))
    expected = model.served.weight.detach()
    model.trained.train()
    sd.sparsify(model)
    assert len(handed) == 1 and torch.equal(handed[0], expected)
    assert_expected_inline(
        capsys.readouterr().out,
        """\
weight          shape    zeros  format
served.weight   64 x 64  50%    2:4: for inference only
trained.weight  64 x 64  50%    dense: torch's 2:4 kernels cannot train; call eval() first
uneven.weight   64 x 64  50%    dense: quicker below 99% zeros
wide.weight     64 x 64  50%    dense: quicker below 99% zeros
""",
    )


def test_amx_is_a_harder_rival(monkeypatch):
    monkeypatch.setattr("sparse_dispatch._pruning.formats.has_amx", lambda dtype: dtype == torch.bfloat16)
    cases = [(0.8, (1, 1)), (0.8, (4, 4)), (0.92, (1, 1)), (0.6, (16, 16))]
    layouts = [sparsify(pruned("zeros", *case).bfloat16())[0].weight.layout for case in cases]
    assert layouts == [torch.strided, torch.strided, CSR, BSR]


@pytest.mark.gpu
def test_two_of_four_on_a_gpu():
    layer, x = nn.Linear(128, 128).cuda().half().eval(), torch.randn(64, 128).cuda().half()
    if not semi_structured.has_sparse_tensor_cores(x.device):
        pytest.skip("needs sparse tensor cores")
    layer.weight.data *= (torch.rand(128, 32, 4).argsort() < 2).view(128, 128).cuda()
    twin = copy.deepcopy(layer)
    with torch.no_grad():
        close(sparsify(layer)(x), copy.deepcopy(twin).double()(x.double()))
    assert semi_structured.holds(layer.weight) and torch.equal(layer.state_dict()["weight"], twin.weight)


def test_bad_input_changes_nothing():
    model = pruned("hooks")
    messages = [message_of(TypeError, sd.sparsify, torch.ones(2))]
    for last in (nn.Linear(16, 2, device="meta"), nn.LazyLinear(2)):
        messages.append(message_of(ValueError, sd.sparsify, nn.Sequential(*model, last)))
    assert prune.is_pruned(model[0])
    assert_expected_inline(
        "\n".join(messages),
        """\
sparsify: needs a module, not Tensor
sparsify: 3.weight is on the meta device; load the weights first
sparsify: 3.weight has no shape yet; run the model once first""",
    )
