"""Products that move between the edges and the nodes, or past an aggregation."""

import math

import pytest
import torch
import torch.nn.functional as F

from support import agree, close, compiled

NODES, EDGES, WIDTH = 20, 150, 16


@pytest.fixture
def edges():
    """The last node has none."""
    return torch.randint(NODES - 1, (2, EDGES))


def normal(*shapes):
    return [torch.randn(shape, dtype=torch.float64) for shape in shapes]


def summed(messages, ids):
    return messages.new_zeros(NODES, *messages.shape[1:]).index_add(0, ids, messages)


def check(function, *shapes):
    agree(compiled(function), *normal(*shapes), oracle=function)


def products_on_edges(lowered):
    dense = [node for node in lowered.nodes if str(node.target).endswith("mm.default")]
    operands = [x.meta["val"] for node in dense for x in node.all_input_nodes]
    return sum(EDGES in x.shape for x in operands) + sum(
        t.count("product") + t.count("outer") for t in lowered.tiles
    )


def test_through_cat_differences_and_gathers(lowered, edges):
    i, j = edges

    def layer(x, weight, bias):
        return summed(F.linear(torch.cat([x[i], x[j] - x[i]], 1), weight, bias).tanh(), i)

    check(layer, (NODES, WIDTH), (WIDTH, 2 * WIDTH), (WIDTH,))
    assert not products_on_edges(lowered) and not lowered.wide_tensors(EDGES)


def test_past_a_sum(lowered, edges):
    i, j = edges

    def layer(x, scale, weight, bias):
        return summed(F.linear((x[i] * x[j]).sin(), weight, bias) * scale, i)

    agree(
        compiled(layer),
        *normal((NODES, WIDTH), (EDGES, 1), (WIDTH, WIDTH), (WIDTH,)),
        oracle=layer,
        grad=False,
    )
    assert not products_on_edges(lowered) and not lowered.wide_tensors(EDGES)


def test_into_the_other_side_of_a_dot(lowered, edges):
    i, j = edges

    def layer(q, e, weight, bias):
        return summed((F.linear(e, weight, bias) * q[i]).sum(1, True) * q[j], i)

    agree(
        compiled(layer), *normal((NODES, WIDTH), (EDGES, 8), (WIDTH, 8), (WIDTH,)), oracle=layer, grad=False
    )
    assert not products_on_edges(lowered)


def test_few_edges_keep_their_product(lowered):
    i, j = torch.randint(5000, (2, EDGES))
    check(lambda x, weight: (torch.cat([x[i], x[j]], 1) @ weight).tanh(), (5000, WIDTH), (2 * WIDTH, WIDTH))
    assert products_on_edges(lowered)


def test_a_difference_of_positions_keeps_its_digits(lowered, edges):
    i, j = edges
    positions, weight = torch.randn(NODES, 3) + 1e4, torch.randn(3, WIDTH)

    def layer(x, weight):
        return summed(((x[i] - x[j]) @ weight).tanh(), i)

    close(compiled(layer)(positions, weight), layer(positions.double(), weight.double()))


@pytest.mark.parametrize("order", ["on the edges", "after the sum"])
def test_a_row_that_no_edge_reads_may_hold_anything(lowered, edges, order):
    i, j = edges
    x, weight = normal((NODES, 64), (64, 8))
    x[-1] = math.nan

    def layer(weight):
        return summed((x[j] @ weight).tanh(), i) if order == "on the edges" else summed(x[j], i) @ weight

    assert agree(compiled(layer), weight, oracle=layer).isfinite().all()


def test_an_input_that_the_graph_overwrites(lowered, edges):
    i, j = edges
    x, weight = normal((NODES, WIDTH), (WIDTH, WIDTH))

    def layer(weight, x):
        out = summed((x[j] @ weight).tanh(), i)
        x.zero_()
        return out

    run = compiled(layer)
    agree(lambda weight: run(weight, x.clone()), weight, oracle=lambda weight: layer(weight, x.clone()))


def mean(x, i, j):
    return summed(x[j], i) / summed(torch.ones(EDGES, 1), i).clamp(min=1)


AGGREGATIONS = {
    "mean": mean,
    "weighted": lambda x, i, j: summed(x[j] * (i + j).cos()[:, None].to(x.dtype), i),
    "two hops": lambda x, i, j: mean(mean(x, i, j), i, j),
    "with itself": lambda x, i, j: summed(x[j], i) + 1.5 * x,
}


def widest_message(lowered):
    programs = [node for node in lowered.nodes if "edge_program" in str(node.target)]
    return max(x.size(1) for node in programs for x in node.meta["val"])


@pytest.mark.parametrize("name", AGGREGATIONS)
def test_a_narrowing_product_goes_before_an_aggregation(lowered, edges, name):
    aggregate = AGGREGATIONS[name]
    check(lambda x, *linear: F.linear(aggregate(x, *edges), *linear), (NODES, 200), (WIDTH, 200), (WIDTH,))
    assert widest_message(lowered) == WIDTH


@pytest.mark.parametrize("name", ["mean", "weighted", "two hops"])
def test_a_widening_product_goes_after_it(lowered, edges, name):
    check(lambda x, weight: AGGREGATIONS[name](x @ weight, *edges), (NODES, WIDTH), (WIDTH, 200))
    assert widest_message(lowered) == WIDTH


def test_a_widening_product_with_a_bias(lowered, edges):
    check(lambda x, *linear: mean(F.linear(x, *linear), *edges), (NODES, WIDTH), (200, WIDTH), (200,))
    assert lowered.programs


def test_an_aggregate_that_is_needed_anyway_stays(lowered, edges):
    check(lambda x, weight: (h := mean(x, *edges)) @ weight + h.amax(), (NODES, 200), (200, WIDTH))
    assert widest_message(lowered) == 200


def test_features_that_a_mask_selects_are_gathered(lowered, edges):
    def layer(x, e):
        is_kept = edges[0] != edges[1]
        i, j = edges[:, is_kept]
        return summed(x[j] * e[is_kept], i)

    agree(compiled(layer), *normal((NODES, WIDTH), (EDGES, WIDTH)), oracle=layer, grad=False)
    assert lowered.wide_tensors() == []
