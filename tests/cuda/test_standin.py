"""All of ``optimize`` through the CUDA branches, for inference, on the stand-in GPU."""

import contextlib
import copy
import gc
import itertools
import tempfile
from unittest import mock

import pytest
import torch
from torch import nn

import autolayout
from autolayout import devices
from autolayout.profiling import clock, session
from tests.cuda import standin
from tests.cuda.child import scenario
from tests.cuda.standin import OnGpu, gpu
from tests.support import Between, Net, assert_close, assert_fast, conv, convolutions_of, image, layers_of

AMPLE = 300  # seconds of budget: the stand-in's clock is steady, so measuring ends long before


def optimized(model, **options):
    """The optimized model on the stand-in GPU, and its report, with the profiles."""
    with tempfile.TemporaryDirectory() as folder:
        options = {"report": f"{folder}/report", **options}
        fast = autolayout.optimize(standin.move(copy.deepcopy(model.eval())), OnGpu(image()), **options)
    return fast, autolayout.report_of(fast)


@contextlib.contextmanager
def registered(name, *arguments, **options):
    autolayout.register(name, *arguments, **options)
    try:
        yield
    finally:
        autolayout.unregister(name)


def was_timed(layer):
    return any(candidate["time_us"] for candidate in layer["candidates"])


def assert_right(fast, model, dtype=None, batch=2):
    x = image(batch)
    with torch.no_grad():
        want = model(x)
        with torch.autocast("cuda", dtype, dtype is not None):
            got = fast(OnGpu(x))
    assert (got.device, got.dtype) == (standin.CUDA, dtype or torch.float32)
    assert_close(got.host.float(), want, 0.03 if dtype else 1e-4)


@pytest.mark.parametrize("dtype", [None, torch.float16, torch.bfloat16], ids=str)
@scenario
def test_a_measured_plan_removes_the_transposes(dtype):
    model = Net()
    fast, report = optimized(model, autocast=dtype, budget=AMPLE)
    for batch in (2, 1):
        assert_right(fast, model, dtype, batch)
    assert_fast(fast)
    assert report.before["transposes"]["count"] > 0 == report.after["transposes"]["count"]
    assert report.data["environment"]["device_name"] == "stand-in"
    assert all(was_timed(layer) for layer in layers_of(fast) if layer["ops"][0] == "conv2d")


@scenario
def test_the_layers_share_a_profiler_session_and_the_heap_is_searched_once():
    model = nn.Sequential(*(conv(width, width + 8) for width in range(8, 48, 8)))
    with (
        mock.patch.object(torch, "__version__", type(torch.__version__)("2.11.0")),
        mock.patch.object(session, "gc", wraps=gc) as heap,
        mock.patch.object(session, "primer", session.Primer(session_s=0.0)),
    ):
        fast, _ = optimized(model, budget=AMPLE)
    assert all(was_timed(layer) for layer in layers_of(fast))
    assert gpu.sessions <= 4  # before, the layers, the conversions, after
    assert heap.get_objects.call_count == 1


@pytest.mark.parametrize(("lost", "calibrated"), [(4, False), (300, False), (300, True)])
@scenario
def test_a_profiler_that_loses_kernels_still_measures(lost, calibrated):
    gpu.lost_kernels, gpu.more_lost_each_session = lost, 1
    with mock.patch.object(session, "primer", session.Primer(session_s=0.0 if calibrated else None)):
        with mock.patch.object(session, "_PRIMER_SIZES", (256, 700)):
            report = autolayout.profile(standin.move(conv().eval()), OnGpu(image()))
        assert session.primer.lost == lost + gpu.sessions - 1
    assert report.before["transposes"]["count"] == 3


@scenario
def test_a_profiler_that_loses_everything_leaves_the_timing_to_events():
    gpu.lost_kernels, model = 10**9, Between(nn.ReLU())
    with (
        mock.patch.object(session, "primer", session.Primer(size=4)),
        mock.patch.object(session, "_PRIMER_SIZES", (4, 16)),
    ):
        fast, report = optimized(model, budget=AMPLE)
    assert not report.before["measured"] and "no kernels" in report.before["reason"]
    assert all(was_timed(layer) for layer in layers_of(fast))
    assert_right(fast, model)
    assert_fast(fast)


@scenario
def test_a_timing_leaves_out_its_preparation_and_gets_its_rounds():
    x, runs = OnGpu(image()), []
    plain = clock.Task(lambda: (runs.append(1), x + 1))
    with_a_copy = clock.Task(lambda copy: copy + 1, lambda: [x.clone()])
    first, second = clock.compare([plain, with_a_copy], standin.CUDA, rounds=7)
    assert first.time_us == pytest.approx(second.time_us) and len(runs) == 2 * 7  # for the kernels, and for the host


@scenario
def test_a_task_costs_the_longer_of_its_kernels_and_its_launches():
    x = OnGpu(image())
    gpu.slow_launches = {"sin": 9000.0, "cos": 4000.0}
    tasks = [clock.Task(x.exp), clock.Task(x.sin), clock.Task(lambda: (x.cos(), x.sin()), overhead=x.cos)]
    times = [timing.time_us for timing in clock.compare(tasks, standin.CUDA)]
    assert times == pytest.approx([standin.Kernel("exp", 2 * x.nbytes).time_us, 9000, 9000])


@scenario
def test_a_kernel_that_is_slow_to_launch_is_priced_and_left_out():
    def build(site):
        return lambda x: (standin.launch(standin.Kernel("quick", 0)), OnGpu(x.host.tanh()))[1]

    for launch_us, is_used in (5.0, True), (50_000.0, False):
        gpu.slow_launches, model = {"quick": launch_us}, Between(nn.Tanh())
        with registered("quick", nn.Tanh, build):
            fast, report = optimized(model, budget=AMPLE)
        (layer,) = [layer for layer in layers_of(fast) if layer["ops"] == ["tanh"]]
        assert {c["implementation"]: c["time_us"] for c in layer["candidates"]}["quick"] == pytest.approx(launch_us)
        assert (layer["implementation"] == "quick") is is_used and report.plan["applied"]
        assert_right(fast, model)


@scenario
def test_torchs_own_operators_are_raced_even_where_another_kernel_wins_alone():
    def build(site):
        name = "alone" if site.alone else "in_a_model"
        return lambda x: (standin.launch(standin.Kernel(name, 0)), OnGpu(x.host.tanh()))[1]

    gpu.slow_launches, model = {"in_a_model": 50_000.0}, Between(nn.Tanh())
    with registered("misleading", nn.Tanh, build):
        fast, report = optimized(model, budget=AMPLE)
    assert "misleading" not in fast.code and report.speedup["vs_original"]["median"] > 1
    assert {layer["layout"] for layer in convolutions_of(fast)} == {"channels_last"}
    assert_right(fast, model)
    assert_fast(fast)


@scenario
def test_an_implementation_of_a_random_layer_gets_the_originals_draws():
    class Noise(nn.Module):
        def forward(self, x):
            return x + torch.randn(x.shape[1], 1, 1, device=x.device)

    state = torch.cuda.get_rng_state()
    with registered("noise", Noise, lambda site: site.modules[0].forward):
        fast, _ = optimized(Between(Noise()), strategy="channels_last")
    assert "noise" in [layer["implementation"] for layer in layers_of(fast)], layers_of(fast)
    assert torch.equal(torch.cuda.get_rng_state(), state)


def greedy_after(runs):
    """Builds a convolution that works ``runs`` times, and then runs out of memory."""

    def build(site):
        count = itertools.count()

        def kernel(x):
            if next(count) >= runs:
                raise torch.OutOfMemoryError("CUDA out of memory")
            return site.modules[0](x)

        return kernel

    return build


@pytest.mark.parametrize("runs", [0, 1], ids=["in its check", "in its timing"])
@scenario
def test_running_out_of_memory_in_a_trial_rules_out_that_candidate(runs):
    model = Between(nn.Tanh())
    with registered("greedy", nn.Conv2d, greedy_after(runs)):
        fast, _ = optimized(model, budget=AMPLE)
    for layer in convolutions_of(fast):
        assert {c["implementation"]: c["unavailable"] for c in layer["candidates"]}["greedy"] == "it ran out of memory"
        assert was_timed(layer)
    assert_right(fast, model)
    assert_fast(fast)


@pytest.mark.parametrize("times", [1, 10**9], ids=["once", "always"])
@scenario
def test_running_out_of_memory_in_the_race_does_not_end_the_run(times):
    model, refused, time_us = Between(nn.Tanh()), [], devices.Cuda.time_us

    def refuse(kernel):
        if len(refused) < times:
            refused.append(kernel)
            raise torch.OutOfMemoryError("CUDA out of memory")

    def short_of_memory(device, function):  # only the race times with events
        with standin.observing(refuse):
            return time_us(device, function)

    with mock.patch.object(devices.Cuda, "time_us", short_of_memory):
        fast, report = optimized(model, budget=AMPLE)
    assert refused and "out of memory" in report.plan["reason"], report.plan["reason"]
    assert_right(fast, model)


@scenario
def test_a_call_does_not_wait_for_the_device():
    fast, _ = optimized(Net(), strategy="channels_last")
    x = OnGpu(image())
    with torch.no_grad():
        fast(x)
        before = gpu.synchronizations
        fast(x)
    assert gpu.synchronizations == before
    assert_fast(fast)


@scenario
def test_optimize_refuses_to_run_inside_a_capture():
    with standin.capturing(), pytest.raises(ValueError, match="before the capture"):
        optimized(Net())
