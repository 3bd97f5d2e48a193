"""Hugging Face's ways to save and to train, on tiny models."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import sparse_dispatch as sd
from lowered import without_inductor
from support import close

transformers = pytest.importorskip("transformers")
IDS = torch.arange(48).view(8, 6) % 20


def pruned():
    config = transformers.GPT2Config(
        vocab_size=20, n_positions=8, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    config.update({"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0, "use_cache": False})
    model = transformers.GPT2LMHeadModel(config)
    for layer in model.modules():
        if isinstance(layer, transformers.Conv1D):
            prune.remove(prune.l1_unstructured(layer, "weight", 0.8), "weight")
    return model


def by_hand(model):
    for layer in model.modules():
        if isinstance(layer, transformers.Conv1D):
            layer.weight = nn.Parameter(layer.weight.detach().to_sparse_csc())
    return sd.wrap(model)


@pytest.mark.parametrize("convert", [sd.sparsify, by_hand])
def test_save_pretrained(convert, tmp_path):
    dense = pruned()
    model = convert(copy.deepcopy(dense))
    assert sd.is_sparse(model.transformer.h[0].mlp.c_fc.weight)
    model.save_pretrained(tmp_path)
    loaded = transformers.GPT2LMHeadModel.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), dense.state_dict(), rtol=0, atol=0)
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    with sd.strict():
        close(model(IDS).logits, dense.double()(IDS).logits)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_the_trainer_trains_saves_and_resumes(is_compiled, tmp_path, fresh_compiler):
    pytest.importorskip("accelerate")
    start = pruned()

    def trained(model, checkpoint=None):
        options = transformers.TrainingArguments(
            tmp_path,
            per_device_train_batch_size=2,
            max_steps=4,
            save_steps=2,
            learning_rate=0.01,
            use_cpu=True,
        )
        rows = [{"input_ids": row, "labels": row} for row in IDS]
        transformers.Trainer(model, options, train_dataset=rows).train(checkpoint)
        return model.state_dict()

    def sparse():
        model = sd.sparsify(copy.deepcopy(start))
        if is_compiled:
            model.compile(backend="sparse_dispatch")
        return model

    masked = copy.deepcopy(start)
    for p in masked.parameters():
        if p.dim() == 2:
            p.register_hook((p != 0).mul)
    expected = trained(masked)
    with without_inductor() as lowered, sd.strict():
        results = [trained(sparse()), trained(sparse(), str(tmp_path / "checkpoint-2"))]
    assert any("block_linear" in text for text in lowered.after) == is_compiled
    results.append(transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "checkpoint-4").state_dict())
    for state in results:
        torch.testing.assert_close(state, expected, rtol=1e-3, atol=1e-4)
