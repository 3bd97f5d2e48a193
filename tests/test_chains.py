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
    check_program(*random_program(random.Random(seed), 3)[:2], compiled)
