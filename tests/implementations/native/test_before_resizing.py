"""A pointwise convolution runs before the upsampling that feeds it, and gives the same result."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from autolayout.implementations.native import library
from autolayout.implementations.native.ops.before_resizing import SplittableWeights
from tests.support import assert_fast, assert_same, conv, forced, image, norm

pytestmark = pytest.mark.skipif(library.why_unavailable() is not None, reason=str(library.why_unavailable()))


class Head(nn.Module):
    def __init__(self, function, inputs, outputs=24):
        super().__init__()
        self.function, self.fine, self.coarse = function, conv(3, 24), conv(24, 130, stride=4)
        self.fuse = nn.Sequential(conv(inputs, outputs, 1), norm(outputs))

    def forward(self, x):
        fine = self.fine(x)
        return self.function(self.fuse, fine, self.coarse(fine))


def like(fine, coarse, mode="bilinear", **options):
    return F.interpolate(coarse, fine.shape[2:], mode=mode, **options)


def pyramid(fuse, fine, coarse):
    pooled = coarse.mean((2, 3), keepdim=True)
    return fuse(torch.cat([like(fine, pooled, "nearest"), fine, like(fine, coarse, align_corners=True)], 1)).relu()


def used_again(fuse, fine, coarse):
    large = like(fine, coarse)
    return fuse(large), large


HEADS = {
    "bilinear": lambda: Head(lambda fuse, fine, coarse: fuse(like(fine, coarse)), 130, 3),
    "by a factor": lambda: Head(lambda fuse, fine, coarse: F.silu(fuse(F.interpolate(coarse, scale_factor=4))), 130),
    "residual": lambda: Head(lambda fuse, fine, coarse: (fuse(like(fine, coarse)) + fine).relu(), 130),
    "cat": lambda: Head(lambda fuse, fine, coarse: fuse(torch.cat([fine, like(fine, coarse)], 1)) + fine, 154),
    "pyramid": lambda: Head(pyramid, 284),
    "used again": lambda: Head(used_again, 130),
}


@pytest.mark.parametrize("name", HEADS)
def test_the_convolution_runs_on_the_small_image(name, monkeypatch):
    parts, real = [], SplittableWeights.part
    monkeypatch.setattr(SplittableWeights, "part", lambda self, *span: parts.append(span) or real(self, *span))
    model = HEADS[name]().eval()
    fast = forced(model, image(2, 3, 24))
    for x in (image(3, 3, 20), torch.randn(1, 3, 17, 30)):
        parts.clear()
        assert_same(fast, model, x)
        assert 130 in [end - start for start, end in parts]
    for value in (math.nan, math.inf):
        x[0, 1, 5, 5] = value
        with torch.no_grad():
            torch.testing.assert_close(fast(x), model(x), equal_nan=True, atol=1e-4, rtol=1e-4)
    model.fuse[0].weight.data.mul_(1.5)
    assert_same(fast, model, image(2, 3, 24))
    assert_same(fast, model, image(1, 3, 1))
    assert_fast(fast)
