"""tests/saved/programs_1 is never written again; see Note [Stored operators]."""

from pathlib import Path

import pytest
import torch

import sparse_dispatch as sd
from sparse_dispatch._export import stored_format
from support import close, message_of, run_python

SAVED = Path(__file__).parents[1] / "saved" / "programs_1"


@pytest.mark.parametrize("path", sorted(SAVED.glob("*.pt2")), ids=lambda path: path.stem)
def test_format_1(path):
    inputs, expected = torch.load(SAVED / "results.pt")[path.stem]
    close(torch.export.load(path).module()(*inputs), expected)


def test_the_schemas_of_format_1():
    for line in (SAVED / "schemas.txt").read_text().splitlines():
        stored = torch._C.parse_schema(line)
        operator = getattr(torch.ops.sparse_dispatch, stored.name.partition("::")[2]).default
        assert operator._schema.is_backward_compatible_with(stored), line


def test_importing_the_package_defines_every_stored_operator():
    script = f"""
        import torch, sparse_dispatch
        names = [line.partition("(")[0] for line in open({str(SAVED / "schemas.txt")!r})]
        print(set(names) - set(torch._C._dispatch_get_all_op_names()))
    """
    assert run_python(script) == "set()\n"


def test_a_later_format_asks_for_an_upgrade(monkeypatch, tmp_path):
    with monkeypatch.context() as later:
        later.setattr(stored_format, "VERSION", 2)
        torch.export.save(sd.export(torch.nn.ReLU(), (torch.ones(2),)), tmp_path / "later.pt2")
    program = torch.export.load(tmp_path / "later.pt2")
    message = "this program was exported in format 2; upgrade sparse_dispatch to use it"
    assert message_of(ValueError, program.module(), torch.ones(2)) == message
    assert message_of(ValueError, sd.package, program, tmp_path / "package.pt2") == message
