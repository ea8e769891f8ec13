"""The whole pass on a GPU. `make gpu-check DEVICE=cpu` runs the same tests on the CPU, so that they cannot rot."""

import copy
import os

import pytest
import torch
from torch import nn

import autolayout
from tests.support import Between, Net, assert_fast, assert_same, forced, image, norm, plan_of

pytestmark = pytest.mark.cuda
DEVICE = os.environ.get("AUTOLAYOUT_DEVICE", "cuda")
HALVES = [torch.bfloat16, torch.float16][: 1 + (DEVICE == "cuda")]


def smooth(*layers):
    """Without ReLU, where rounding in TF32 or half precision would flip gradients."""
    return Between(nn.Sequential(*layers, nn.SiLU())).to(DEVICE)


@pytest.mark.parametrize("dtype", [None, *HALVES], ids=str)
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("middle", [norm, lambda: nn.GroupNorm(2, 8), lambda: nn.ReflectionPad2d(1)])
def test_results_equal_the_originals(middle, training, dtype):
    model = smooth(middle()).train(training)
    twin, fast = copy.deepcopy(model), forced(model, image(4).to(DEVICE), autocast=dtype)
    with torch.autocast(DEVICE, dtype, dtype is not None):
        for batch in (4, 1):
            assert_same(fast, twin, image(batch).to(DEVICE), tolerance=0.06 if dtype else 0.01)
    assert_fast(fast)


def test_a_fused_step_refreshes_the_cached_weights():
    model, x = Net().to(DEVICE).eval(), image().to(DEVICE)
    fast = forced(model, x)
    assert_same(fast, model, x, tolerance=0.01)
    model(x).sum().backward()
    torch.optim.Adam(model.parameters(), 0.3, fused=True).step()
    assert_same(fast, model, x, tolerance=0.01)
    assert plan_of(fast)["cached_weight_bytes"] > 0


def test_measuring_sees_kernels_and_leaves_flags_and_generators_alone():
    def state():
        cudnn, generator = torch.backends.cudnn, getattr(torch, DEVICE) if DEVICE == "cuda" else torch
        return cudnn.benchmark, cudnn.deterministic, cudnn.allow_tf32, generator.get_rng_state().tolist()

    model, x = nn.Sequential(Net(64), nn.Dropout()).to(DEVICE), image(16 if DEVICE == "cuda" else 2, 64, 32).to(DEVICE)
    before = state()
    report = autolayout.report_of(autolayout.optimize(model, x, budget=6))
    assert state() == before
    assert report.before["measured"] and report.before["kernels"]["count"] > 0
    assert any(layer["cost_us"]["original"] for layer in report.plan["layers"])
