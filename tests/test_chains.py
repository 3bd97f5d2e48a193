import random

import pytest
from hypothesis import given, note, settings
from hypothesis import strategies as st

from chains import check_program, random_program
from support import compiled


@settings(max_examples=600)
@given(st.integers(0, 2**32), st.integers(1, 4))
def test_eager(seed, length):
    program, operands, names = random_program(random.Random(seed), length)
    note(f"{names} on {operands}")
    check_program(program, operands)


@pytest.mark.parametrize("seed", range(6))
def test_compiled(seed, fresh_compiler):
    chance = random.Random(seed)
    programs = iter(lambda: random_program(chance, 3), None)
    # A graph takes a size that depends on the data not to be 1, so it cannot broadcast one.
    program, operands, _ = next(found for found in programs if "mask" not in found[2][:-1])
    check_program(program, operands, compiled)
