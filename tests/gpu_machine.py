"""Lets the GPU's tests run from a checkout, where only torch, Triton and pytest are installed."""

import importlib.util
import sys
import unittest
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

OPTIONAL = ("deepspeed", "hypothesis", "matplotlib", "numpy", "scipy", "torch_geometric")


def _assert_expected_inline(actual, expected):
    assert actual == expected


def stand_in_for_what_is_missing():
    if "sparse_dispatch" not in torch.compiler.list_backends():  # the package is not installed
        from sparse_dispatch._backend import backend

        torch._dynamo.register_backend(backend, name="sparse_dispatch")
    if not importlib.util.find_spec("expecttest"):  # goldens are still compared
        sys.modules["expecttest"] = SimpleNamespace(
            assert_expected_inline=_assert_expected_inline, TestCase=unittest.TestCase
        )
    if not importlib.util.find_spec("hypothesis"):  # only the tests that it drives are skipped
        skip = pytest.mark.skip("needs hypothesis")
        sys.modules["hypothesis"] = mock.MagicMock(given=lambda *_, **__: skip)
        sys.modules["hypothesis"].settings.return_value = lambda test: test


class ModuleWithOptionalImports(pytest.Module):
    def collect(self):
        try:
            return super().collect()
        except self.CollectError as error:
            if (name := (getattr(error.__cause__, "name", None) or "").partition(".")[0]) in OPTIONAL:
                pytest.skip(f"needs {name}", allow_module_level=True)
            raise
