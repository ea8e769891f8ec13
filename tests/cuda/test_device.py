"""The whole pass on a GPU. `make gpu-check DEVICE=cpu` runs the same tests on the CPU, so that they cannot rot."""

import copy
import os

import pytest
import torch
from torch import nn

import autolayout
from tests.support import Between, Net, assert_close, assert_fast, assert_same, forced, image, norm, operators, plan_of

pytestmark = pytest.mark.cuda
DEVICE = os.environ.get("AUTOLAYOUT_DEVICE", "cuda")
ON_GPU = DEVICE == "cuda"
HALVES = [torch.bfloat16, torch.float16] if ON_GPU else [torch.bfloat16]
gpu_only = pytest.mark.skipif(not ON_GPU, reason="the CPU has no streams")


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


@pytest.mark.parametrize("options", [{"foreach": False}, {"foreach": True}, {"fused": True}], ids=str)
def test_an_optimizers_step_is_followed(options):
    model, x = Net().to(DEVICE).eval(), image().to(DEVICE)
    fast = forced(model, x)
    assert_same(fast, model, x, tolerance=0.01)
    model(x).sum().backward()
    torch.optim.Adam(model.parameters(), 0.3, **options).step()
    assert_same(fast, model, x, tolerance=0.01)
    assert_fast(fast)
    assert (plan_of(fast)["cached_weight_bytes"] > 0) != ON_GPU  # a GPU folds its weights in each call


@pytest.mark.skipif(not ON_GPU, reason="the CPU has no cuDNN")
@pytest.mark.parametrize("dtype", [None, *HALVES], ids=str)
def test_cudnns_fused_call_gives_the_originals_results_and_keeps_nan(dtype):
    model, x = Net().to(DEVICE).eval(), image().to(DEVICE)
    try:
        fast = forced(copy.deepcopy(model), x, autocast=dtype, pin={nn.Conv2d: "cudnn_conv"})
    except ValueError as refusal:
        if "cuDNN" not in str(refusal):
            raise
        pytest.skip(str(refusal))
    with torch.no_grad(), torch.autocast(DEVICE, dtype, dtype is not None):
        assert_same(fast, model, x, tolerance=0.06 if dtype else 0.01)
        assert "aten::cudnn_convolution_relu" in operators(fast, x)
        assert fast(x * torch.nan).isnan().all()
    assert_fast(fast)


def test_measuring_sees_kernels_and_leaves_flags_and_generators_alone(tmp_path):
    def state():
        cudnn, generator = torch.backends.cudnn, torch.cuda if ON_GPU else torch
        return cudnn.benchmark, cudnn.deterministic, cudnn.allow_tf32, generator.get_rng_state().tolist()

    model, x = nn.Sequential(Net(64), nn.Dropout()).to(DEVICE), image(16 if ON_GPU else 2, 64, 32).to(DEVICE)
    before = state()
    report = autolayout.report_of(autolayout.optimize(model, x, budget=6 if ON_GPU else 2, report=tmp_path / "a"))
    assert state() == before
    assert report.before["measured"] and report.before["kernels"]["count"] > 0
    assert any(candidate["time_us"] for layer in report.plan["layers"] for candidate in layer["candidates"])


@gpu_only
@torch.no_grad()
def test_a_captured_graph_follows_the_weights():
    model, x, graph = Net().to(DEVICE).eval(), image().to(DEVICE), torch.cuda.CUDAGraph()
    fast = forced(model, x)
    for warmed in (fast, model):
        warmed(x)
    with torch.cuda.graph(graph):
        output = fast(x)
    model.stem[0].weight.neg_()
    graph.replay()
    assert_close(output, model(x), 0.01)


@gpu_only
@torch.no_grad()
def test_weights_derived_on_one_stream_are_ready_on_another():
    model, x, streams = Net(64).to(DEVICE).eval(), image(16, 64, 32).to(DEVICE), [torch.cuda.Stream() for _ in range(2)]
    fast, outputs = forced(model, x), []
    model.stem[0].weight.neg_()
    torch.cuda.synchronize()
    for stream in streams:
        with torch.cuda.stream(stream):
            outputs.append(fast(x))
    torch.cuda.synchronize()
    assert_close(outputs, [model(x)] * 2, 0.01)
