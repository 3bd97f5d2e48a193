"""Each check finds a fault that is planted for it, and passes the kernel without the fault."""

import pytest
import torch
import triton
import triton.language as tl

from ptx import driver
from support import message_of


@triton.jit
def copy(x, y, loaded, stored):
    k = tl.arange(0, 128)
    tl.store(y + k, tl.load(x + k, k < loaded, other=0), k < stored)


@pytest.mark.parametrize(("loaded", "stored", "verb"), [(101, 100, "load"), (100, 101, "store")])
def test_one_element_too_many(loaded, stored, verb):
    x, y = torch.randn(128)[:100], torch.zeros(128)[:100]
    copy[(1,)](x, y, 100, 100)
    assert torch.equal(x, y)
    assert f"copy: {verb} out of bounds" in message_of(RuntimeError, copy[(1,)], x, y, loaded, stored)


@triton.jit(do_not_specialize=["start"])
def copy_vectors(x, y, start):
    k = tl.arange(0, 512)
    tl.store(y + k, tl.load(x + tl.multiple_of(start + tl.program_id(0), 4) + k))


def test_a_false_promise_of_alignment():
    x, y = torch.randn(600), torch.zeros(512)
    assert "ld.global.v4" in copy_vectors[(1,)](x, y, 4).asm["ptx"] and torch.equal(y, x[4:516])
    assert "misaligned address" in message_of(RuntimeError, copy_vectors[(1,)], x, y, 2)


@triton.jit(do_not_specialize=["step"])
def scatter(y, index, step):
    k = tl.arange(0, 128)
    tl.store(y + tl.load(index + k), k + tl.program_id(0) * step)


@pytest.mark.parametrize(("twin", "step"), [(0, 1), (100, 0), (1, 0)], ids=["programs", "warps", "lanes"])
def test_two_stores(twin, step):
    y, index = torch.full((128,), -1, dtype=torch.int32), torch.arange(128)
    scatter[(2,)](y, index, 0)  # equal values are no race
    assert torch.equal(y, index)
    index[twin] = 0
    assert "race between two stores" in message_of(RuntimeError, scatter[(1 + step,)], y, index, step)


@triton.jit
def reverse(x, WAITS: tl.constexpr):
    k = tl.arange(0, 128)
    values = tl.load(x + k)
    if WAITS:
        tl.debug_barrier()
    tl.store(x + 127 - k, values)


@pytest.mark.parametrize("seed", range(4))
def test_a_missing_barrier(seed):
    driver.seed_order(seed)
    reverse[(1,)](x := torch.arange(128), True)
    assert torch.equal(x, torch.arange(128).flip(0))
    assert "race between a load and a store" in message_of(RuntimeError, reverse[(1,)], x, False)


@triton.jit
def one_writes(x, y):
    if tl.program_id(0) == 0:
        tl.store(x, 1)
    else:
        tl.store(y + tl.program_id(0), tl.load(x))


def test_a_load_races_with_an_earlier_store_and_a_later_one():
    blamed = set()
    for seed in range(8):
        driver.seed_order(seed)
        message = message_of(RuntimeError, one_writes[(3,)], torch.zeros(1), torch.zeros(3))
        blamed.add(message.split("race between a load and a store, at ")[1][:2])
    assert blamed == {"ld", "st"}


@triton.jit
def last_one_adds(parts, done, total, ORDER: tl.constexpr):
    k = tl.arange(0, 128)
    tl.store(parts + tl.program_id(0) * 128 + k, k + 1)
    tl.debug_barrier()
    if tl.atomic_add(done, 1, sem=ORDER) == 3:
        tl.store(total, tl.sum(tl.load(parts + tl.arange(0, 512))))


def test_programs_are_ordered_only_by_release_and_acquire():
    def run(order):
        last_one_adds[(4,)](
            torch.zeros(512), torch.zeros(1, dtype=torch.int32), total := torch.zeros(1), order
        )
        return total.item()

    assert run("acq_rel") == 4 * sum(range(129))
    assert "race between a load and a store" in message_of(RuntimeError, run, "relaxed")


@triton.jit
def with_assembly(y, TEXT: tl.constexpr):
    k = tl.arange(0, 128)
    tl.store(y + k, tl.inline_asm_elementwise(TEXT, "=r,r", [k], tl.int32, False, 1) + tl.sum(k))


FIRST_LANES = "{ .reg .pred p; setp.lt.u32 p, $1, %d; @p bra skip; bar.sync 0; skip: mov.b32 $0, $1; }"


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("sad.u32 $0, $1, $1, $1;", "unknown instruction, at sad.u32"),
        ("add.sat.s32 $0, $1, $1;", "unknown instruction, at add.sat.s32"),
        ("mov.u32 $0, %clock;", "unknown PTX operand %clock"),
        ("ld.shared.b32 $0, [4096];", "load out of bounds in shared memory"),
        ("st.shared.b32 [0], $1; mov.b32 $0, $1;", "race between two stores in shared memory"),
        (FIRST_LANES % 32, "warps diverge"),
        (FIRST_LANES % 5, "lanes diverge"),
        ("again: bra again; mov.b32 $0, $1;", "endless loop"),
    ],
)
def test_faults_in_assembly(text, fault):
    assert fault in message_of(RuntimeError, with_assembly[(1,)], torch.zeros(128, dtype=torch.int32), text)


@triton.jit(debug=True)
def assert_positive(x):
    tl.device_assert(tl.load(x + tl.arange(0, 128)) > 0, "positive")


def test_a_device_side_assertion():
    assert_positive[(1,)](x := torch.ones(128))
    x[77] = 0
    assert "device-side assertion" in message_of(RuntimeError, assert_positive[(1,)], x)


@triton.jit
def take_tickets(counter, tickets):
    k = tl.arange(0, 128)
    tl.store(tickets + tl.program_id(0) * 128 + k, tl.atomic_add(counter + k * 0, 1))


def test_instructions_are_counted_and_a_launch_can_be_left_out():
    x, y, counts = torch.ones(128), torch.zeros(128), [driver.warp_instructions()]
    with driver.returning_at_once():
        copy[(1,)](x, y, 100, 100)
    assert not y.any() and driver.warp_instructions() == counts[0]
    for programs in (1, 3):
        copy[(programs,)](x, y, 100, 100)
        counts.append(driver.warp_instructions())
    assert counts[2] - counts[1] == 3 * (counts[1] - counts[0]) > 0


def test_programs_and_warps_are_shuffled():
    take_tickets[(8,)](torch.zeros(1, dtype=torch.int32), tickets := torch.zeros(8, 4, 32, dtype=torch.int32))
    assert torch.equal(tickets.flatten().sort().values, torch.arange(1024))
    assert (tickets[:, 0, 0].diff() < 0).any() and (tickets[:, :, 0].diff() < 0).any()
