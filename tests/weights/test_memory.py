"""A digest differs after any ordinary edit, both as a native hash and without the library."""

import itertools

import pytest
import torch

from autolayout.weights import memory


@pytest.fixture(params=["hash", "copy"], autouse=True)
def digests(request, monkeypatch):
    if request.param == "copy":
        monkeypatch.setattr(memory, "_find_kernel", lambda: None)
    elif memory._find_kernel() is None:
        pytest.skip("needs the native library")


def is_unchanged(tensor):
    pieces = memory.pieces_of([tensor])
    return memory.comparison(pieces, memory.digests_of(pieces))


EDITS = {
    "negate": lambda w: w.neg_(),
    "negate_two_filters": lambda w: w[:2].neg_(),
    "double": lambda w: w.mul_(2),
    "double_and_halve": lambda w: (w[0].mul_(2), w[1].div_(2)),
    "permute_filters": lambda w: w.copy_(w.roll(1, 0)),
    "swap_halves": lambda w: w.copy_(w.roll(len(w) // 2, 0)),
    "permute_inputs": lambda w: w.copy_(w.flip(1)),
    "mirror": lambda w: w.copy_(w.flip(3)),
    "transpose": lambda w: w.copy_(w.transpose(2, 3).clone()),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("shape", [(2, 2, 2, 2), (16, 32, 2, 2), (128, 256, 2, 2), (6, 5, 3, 3)])
def test_edits_of_a_whole_weight(shape, dtype):
    for name, edit in EDITS.items():
        weight = torch.randn(shape).to(dtype)
        unchanged = is_unchanged(weight)
        assert unchanged()
        edit(weight)
        assert not unchanged(), name


@pytest.mark.parametrize("length", [1, 3, 63, 64, 65, 511, 512, 1100])
def test_every_byte_counts_and_no_other(length):
    around = torch.zeros(length + 2, dtype=torch.uint8)
    unchanged = is_unchanged(around[1:-1])
    for at in range(length + 2):
        around[at] = 128
        assert unchanged() == (at in (0, length + 1))
        around[at] = 0


@pytest.mark.parametrize("fill", [torch.zeros, torch.ones])
def test_no_two_sign_flips_or_moves_of_a_value_look_alike(fill):
    values, seen = fill(280), set()
    array, pieces = values.numpy(), memory.pieces_of([values])
    pairs = list(itertools.combinations(range(0, 280, 4), 2))  # these meet in the same lanes at every width
    for first, second in pairs:
        array[[first, second]] *= -1
        seen.add(*memory.digests_of(pieces))
        array[[first, second]] *= -1
    assert len(seen) == len(pairs)


def test_a_large_weight_on_several_threads():
    weight, threads = torch.randn(1 << 19), torch.get_num_threads()
    unchanged = is_unchanged(weight)
    torch.set_num_threads(3)
    try:
        for at in (0, 1 << 16, 300_001, -1):
            assert unchanged()
            weight[at] *= -1
            assert not unchanged()
            weight[at] *= -1
    finally:
        torch.set_num_threads(threads)


def test_a_view_is_compared_from_its_first_element_to_its_last():
    whole = torch.randn(8, 8)
    unchanged = is_unchanged(whole[2:6].t()[1:])
    whole[1], whole[6] = 0, 0
    assert unchanged()
    whole[5, 7] = 0
    assert not unchanged()


def test_a_shrunk_storage_and_a_negative_view_do_not_hold_their_values():
    tensor = torch.randn(8)
    assert memory.holds_its_values(tensor) and not memory.holds_its_values(tensor._neg_view())
    head, tail = tensor[:4], tensor[4:]
    tensor.untyped_storage().resize_(16)
    assert memory.holds_its_values(head) and not memory.holds_its_values(tail)
