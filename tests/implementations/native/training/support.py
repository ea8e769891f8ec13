"""Seeded examples for the training kernels, and comparisons with torch in double precision."""

import math

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st

from autolayout.implementations.native import library
from autolayout.implementations.native.planner.executable import shared_arenas

needs_library = pytest.mark.skipif(library.why_unavailable() is not None, reason=str(library.why_unavailable()))
# Every tail of every vector width, and a few counts that fill several tiles.
channel_counts = st.one_of(st.integers(1, 35), st.sampled_from([48, 64, 67, 81]))
poisons = st.sampled_from([None, None, None, math.nan, math.inf, -math.inf])
seeds = st.integers(0, 1000)


def examples(count):
    return settings(max_examples=count, deadline=None, derandomize=True, database=None)


def start(seed):
    """Seed torch, and free the scratch memory so that a sanitizer sees its exact size."""
    torch.manual_seed(seed)
    library.release_scratch()
    shared_arenas().clear()


def poisoned(tensor, poison):
    if poison is not None:
        tensor.view(-1)[torch.randint(tensor.numel(), ())] = poison
    return tensor


def laid_out(tensor, variant):
    """The same image in channels_last, as a slice of a wider one, or contiguous."""
    if variant % 4 == 3:
        return tensor.clone()
    extra = 3 * (variant % 4 == 2)
    wide = torch.full((len(tensor), *tensor.shape[2:], tensor.shape[1] + extra), math.nan).movedim(-1, 1)
    return wide[:, extra:].copy_(tensor)


def assert_matches(got, want, tolerance=2e-5, floor=1e-3):
    """Close where torch's is finite, and not finite where it is not."""
    assert got.shape == want.shape
    got, want = got.detach().double(), want.detach().double()
    finite = want.isfinite()
    assert torch.equal(got.isfinite(), finite)
    if finite.any():
        assert (got - want)[finite].abs().max() <= tolerance * max(want[finite].abs().max(), floor)


def assert_like_torch(native, reference, tensors, seed, tolerance=2e-5, floor=1e-3, gradients=True):
    """Compare a result and its gradients. The first tensor is an image, and others may be None."""
    ours = [t if t is None else t.clone() for t in tensors]
    ours[0] = laid_out(tensors[0], seed)
    theirs = [t if t is None else t.double() for t in tensors]
    leaves = [[t.requires_grad_() for t in side if t is not None] for side in (ours, theirs)]
    got, want = native(*ours), reference(*theirs)
    assert_matches(got, want, tolerance, floor)
    grad = torch.randn(want.shape)
    found = torch.autograd.grad(got, leaves[0], laid_out(grad, seed // 4), retain_graph=True)
    at = seed % len(found)  # a gradient that is asked for alone takes other paths
    (alone,) = torch.autograd.grad(got, leaves[0][at], laid_out(grad, seed // 4))
    if gradients:
        for a, b in zip(found, torch.autograd.grad(want, leaves[1], grad.double()), strict=True):
            assert_matches(a, b, tolerance, floor)
        assert_matches(alone, found[at], tolerance, floor)
    return found
