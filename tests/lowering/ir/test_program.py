import pytest

from sparse_dispatch.lowering.ir import edge_program, epilogue
from sparse_dispatch.lowering.ir.expressions import Expressions, Layout
from sparse_dispatch.lowering.ir.program import numbered_text_of
from support import message_of

EDGES, TILES = edge_program.parse, edge_program.parse_tiles


def test_equal_parts_are_computed_once_and_the_text_is_read_back():
    load = Expressions().load
    a, b = load(0, "i", Layout(2, 3)), load(1, "e")
    text = numbered_text_of([("sum", [(a * b) * (a * b) - 1e-7]), ("max", [a * 1.0, -float("inf")])])
    assert text == (
        "t0 = mul(x0[i,h], x1[e]); t1 = mul(t0, t0); t2 = sub(t1, 1e-07); return sum(t2), max(x0[i,h], -inf)"
    )
    assert str(EDGES(text)) == text and EDGES(text) is EDGES(text)


@pytest.mark.parametrize(
    ("parse", "text", "message"),
    [
        (epilogue.parse, "t0 = add(acc); return t0", "epilogue: cannot read 'add(acc)'"),
        (epilogue.parse, "t0 = add(acc, t1); return t0", "epilogue: cannot read 't1'"),
        (epilogue.parse, "t0 = sum_width(acc); return t0", "epilogue: cannot read 'sum_width(acc)'"),
        (epilogue.parse, "return x0[i]", "epilogue: cannot read 'x0[i]'"),
        (EDGES, "return x0[i]", "edge_program: cannot read 'x0[i]'"),
        (EDGES, "return each(x0[i]), sum(x0[i])", "edge_program: no kernel has the results each sum"),
        (EDGES, "return total(x0[i])", "edge_program: no kernel has the results total"),
        (TILES, "return sum_i(1.0)", "edge_tiles: a result must be of a read or a step"),
        (TILES, "return each(x0[i,h])", "edge_tiles: cannot read 'x0[i,h]'"),
        (
            TILES,
            "t0 = repeat(x0[i], 0.5); return each(t0)",
            "edge_tiles: repeat(x0[i], 0.5) needs a positive count",
        ),
        (
            TILES,
            "t0 = product(x0[i], x1[e]); return each(t0)",
            "edge_tiles: product(x0[i], x1[e]) needs a matrix that all entries share",
        ),
    ],
)
def test_the_verifier(parse, text, message):
    assert message_of(ValueError, parse, text) == message


@pytest.mark.parametrize("step", ["add(x0[e], x1[0])", "product(x0[e], x1[0])", "sum_groups(x0[e], 2.0)"])
def test_widths_must_fit(step):
    program = TILES(f"t0 = {step}; return each(t0)")
    assert f"{step} cannot take the widths [3, " in message_of(ValueError, program.shapes, [3, 4])
