"""Whole regions, through ``optimize``."""

import copy
import gc
import math
import os
import pickle
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from autolayout.implementations.native import library
from autolayout.implementations.native.ops import moves
from autolayout.implementations.native.planner import executable, region
from tests.support import Net, assert_close, assert_fast, assert_same, conv, forced, image, norm, operators

pytestmark = pytest.mark.skipif(library.why_unavailable() is not None, reason=str(library.why_unavailable()))


class Around(nn.Module):
    """A function of two feature maps, between convolutions."""

    def __init__(self, function, channels=18):
        super().__init__()
        self.function, self.left, self.right = function, conv(3, 18), conv(3, 18, 1)
        self.last, self.gate, self.gain = conv(channels, 5), conv(18, 18, 1), nn.Parameter(torch.randn(18, 1, 1))
        self.norm, self.layer_norm, self.linear = norm(18), nn.LayerNorm(18), nn.Linear(18, 18)
        self.group_norm, self.prelu = nn.GroupNorm(3, 18), nn.PReLU(18)

    def forward(self, x):
        return self.last(self.function(self, self.left(x), self.right(x)))


def shuffled(x):
    batch, channels, height, width = x.size()
    return x.view(batch, 2, channels // 2, height, width).transpose(1, 2).contiguous().view(batch, -1, height, width)


def dense_block(self, a, b):
    third = self.gate(torch.cat([a, b], 1)[:, 5:23])
    return torch.cat([torch.cat([a, b, third], 1), a], 1)


def arithmetic_on_tokens(self, a, b):
    x = F.gelu(self.linear(a.permute(0, 2, 3, 1)))
    return (x + torch.addcmul(self.linear.bias, self.layer_norm.weight, x * x)).permute(0, 3, 1, 2) + b


BETWEEN = {
    "spatial_maximum": (lambda m, a, b: a * b.amax((2, 3), keepdim=True), 18),
    "spatial_norm": (lambda m, a, b: a * b.norm(p=2, dim=(2, 3), keepdim=True), 18),
    "spatial_norm_with_channels_last": (
        lambda m, a, b: a * torch.linalg.vector_norm(b.permute(0, 2, 3, 1), 2, (1, 2), True).permute(0, 3, 1, 2),
        18,
    ),
    "squeeze_excite": (lambda m, a, b: a * m.gate(F.adaptive_avg_pool2d(b, 1)).sigmoid(), 18),
    "gate_by_linear": (lambda m, a, b: a * m.linear(b.mean((2, 3))).sigmoid()[:, :, None, None], 18),
    "dense_block": (dense_block, 72),
    "same_twice": (lambda m, a, b: torch.cat([a, a], 1), 36),
    "split_and_swap": (lambda m, a, b: torch.cat([*a.split([7, 11], 1)[::-1], b.chunk(2, 1)[0]], 1), 27),
    "shuffle": (lambda m, a, b: shuffled(torch.cat([a, b], 1)), 36),
    "tokens": (
        lambda m, a, b: F.gelu(m.linear(m.layer_norm(a.permute(0, 2, 3, 1)))).permute(0, 3, 1, 2) * m.gain + b,
        18,
    ),
    "pre_activation": (lambda m, a, b: F.mish(m.norm(torch.cat([a[:, :9], b[:, 9:]], 1))), 18),
    "group_norm": (lambda m, a, b: F.silu(m.group_norm(a + 50) + b), 18),
    "instance_norm": (lambda m, a, b: m.prelu(F.instance_norm(a)) * b, 18),
    "resize_to_a_size": (lambda m, a, b: F.interpolate(F.max_pool2d(a, 2), b.shape[2:], mode="bilinear") + b, 18),
    "upsample_and_convolve": (lambda m, a, b: F.interpolate(a * b, scale_factor=2.0), 18),
    "pad_by_parity": (lambda m, a, b: F.pad(a + b, (0, a.shape[3] % 2, 1, 1), "reflect").clamp(-1, 1), 18),
    "subtract": (lambda m, a, b: (F.avg_pool2d(a, 3, 1, 1) - a).relu() * (1 - b.sigmoid()), 18),
    "subtract_from_a_constant_and_a_mean": (lambda m, a, b: (m.gain - a) * (a.mean((2, 3), keepdim=True) - b), 18),
    "subtract_in_place": (lambda m, a, b: (a * b).sub_(b), 18),
    "addcmul": (lambda m, a, b: torch.addcmul(m.gain, m.gain, a) * torch.addcmul(a, b, b.mean((2, 3), True)), 18),
    "arithmetic_on_tokens": (arithmetic_on_tokens, 18),
    "focus": (lambda m, a, b: torch.cat([a[..., ::2, ::2], b[..., ::2, ::2]], 1), 36),
}


@pytest.mark.parametrize("name", BETWEEN)
def test_what_lies_between_convolutions_joins_one_call(name):
    model = Around(*BETWEEN[name]).eval()
    fast = forced(model, image(2, 3))
    broken = image(3, 3)
    broken[1, 0, 4, 4] = math.nan
    for x in (image(2, 3), image(1, 3, 7), image(5, 3, 19), broken):
        assert_same(fast, model, x)
    with torch.no_grad():
        assert operators(fast, image(2, 3))[region.LABEL] == 1, fast.code
    assert_fast(fast)


@pytest.mark.parametrize("channels", [16, 17, 23, 31, 45])
def test_norms_over_every_tail_size(channels):
    norms = nn.GroupNorm(1, channels), nn.InstanceNorm2d(channels, affine=True), nn.LayerNorm(channels)
    for parameter in nn.ModuleList(norms).parameters():
        parameter.data.normal_()
    model = nn.Sequential(conv(3, channels, 1), *norms).eval()
    fast = forced(model, torch.randn(2, 3, 5, channels))

    @settings(max_examples=12, deadline=None, derandomize=True, database=None)
    @given(st.integers(1, 3), st.integers(1, 40), st.sampled_from([0.0, 30.0, math.nan, math.inf]))
    def check(batch, height, offset):
        x = torch.randn(batch, 3, height, channels)
        x[0, 0] += offset
        assert_same(fast, model, x, tolerance=2e-4)

    check()
    assert "native_conv_joined" in fast.code and "norm(" not in fast.code


@pytest.mark.parametrize("align_corners", [False, True])
def test_an_enlarged_output_is_computed_in_the_originals_layout(align_corners, monkeypatch):
    model = nn.Sequential(conv(3, 5), nn.Upsample((37, 41), mode="bilinear", align_corners=align_corners)).eval()
    fast, planned, real = forced(model, image(2, 3)), [], moves._resize_planes
    monkeypatch.setattr(moves, "_resize_planes", lambda *args: planned.append(args[0].shape[2]) or real(*args))
    broken = image(2, 3, 9)
    broken[1, 0, 4, 4] = math.inf
    for x in (image(1, 3, 5), image(3, 3, 18), image(2, 3, 30), broken):
        assert_same(fast, model, x)
    assert planned == [5, 18, 9]


def test_a_layer_that_declines_a_size_runs_through_torch_and_the_rest_stays_native():
    model = Around(lambda m, a, b: F.max_pool2d(a, 3, 2) + (b - b.mean(0))[:, :, :5, :5]).eval()
    fast, x = forced(model, image(1, 3)), image(2, 3)  # with two images, the mean mixes them
    assert_same(fast, model, x)
    with torch.no_grad():
        counts = operators(fast, x)
        assert (counts[region.LABEL], counts["aten::mean"], counts["aten::convolution"]) == (2, 1, 0)
        with pytest.raises(RuntimeError, match="must match the size"):
            fast(image(2, 3, 20))


def test_results_keep_their_values_through_later_calls_and_other_threads():
    class Features(Net):
        def forward(self, x):
            first = self.stem(x)
            return first, torch.cat([first, self.body(first)], 1)

    model, inputs = Features().eval(), [image(1 + index % 3, 8, 9 + index % 5) for index in range(40)]
    fast = forced(model, image().contiguous(memory_format=torch.channels_last))
    inputs = [x.contiguous(memory_format=torch.channels_last) for x in inputs]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(torch.no_grad()(fast), inputs))
    for x, result in zip(inputs, results, strict=True):
        assert_close(result, model(x))
    assert_fast(fast)


def test_a_large_batch_runs_in_waves(monkeypatch):
    monkeypatch.setattr(executable, "_WAVE_FLOATS", 20_000)
    model = nn.Sequential(Net().stem, conv(16, 300), nn.MaxPool2d(4), conv(300, 40), nn.ReLU()).eval()
    fast, threads = forced(model, image()), torch.get_num_threads()
    try:
        for count in (1, 2, 3):
            torch.set_num_threads(count)
            for batch in (1, 4, 7, 11):
                assert_same(fast, model, image(batch))
    finally:
        torch.set_num_threads(threads)


def test_plans_stay_bounded_under_changing_sizes(monkeypatch):
    monkeypatch.setattr(region, "_REMEMBERED", 4)
    fast = forced(Net().eval(), image())
    (joined,) = [node.target.func for node in fast.graph.nodes if node.name == "joined"]
    with torch.no_grad():
        for size in range(4, 20):
            fast(image(1, 8, size))
    assert len(joined._plans[1]) == 4


def test_live_weights_reach_a_region():
    model = Net().eval()
    fast = forced(model, image())
    for parameter in model.parameters():
        assert_same(fast, model, image())
        parameter.data.mul_(1.5)
    model.body[0].weight.data[0, 0, 0, 0] = math.inf
    assert_same(fast, model, image())


WITHOUT = """
import pickle, sys, torch, autolayout
fast, model, x = pickle.load(open(sys.argv[1], "rb"))
replayed = autolayout.optimize(model, x, plan=autolayout.report_of(fast))
with torch.no_grad():
    for each in (fast, replayed):
        torch.testing.assert_close(each(x), model(x), rtol=1e-4, atol=1e-5)
        assert "packed_conv" in each.code and "native" not in each.code and not autolayout.fallbacks(each)
assert "AUTOLAYOUT_NATIVE=0" in autolayout.report_of(replayed).to_html()
"""


def test_a_pickle_and_a_plan_work_where_the_library_is_missing(tmp_path):
    model = Net().eval()
    fast = forced(model, image())
    assert "native_conv" in fast.code
    (tmp_path / "stored").write_bytes(pickle.dumps((fast, copy.deepcopy(model), image())))
    environment = {**os.environ, library.OVERRIDE: "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", WITHOUT, tmp_path / "stored"], env=environment, check=True)


def test_a_region_of_many_segments_is_planned_once(monkeypatch):
    monkeypatch.setattr(region, "_REMEMBERED", 2)
    model = nn.Sequential(*[layer for _ in range(3) for layer in (conv(), nn.LayerNorm(16))]).eval()
    fast = forced(model, image(size=16))
    assert_same(fast, model, image(size=16))
    monkeypatch.delattr(region.Region, "_plan")
    assert_same(fast, model, image(size=16))
    assert_fast(fast)


@torch.no_grad()
def test_the_tables_of_long_inputs_stay_bounded(monkeypatch):
    monkeypatch.setattr(region, "_REMEMBERED_BYTES", 100_000)
    model, tables = nn.Conv1d(2, 2, 3, padding=1, padding_mode="reflect").eval(), []

    class Counted(region.Builder):
        def table(self, numbers):
            address = super().table(numbers)
            tables.append(weakref.ref(self.kept[-1]))
            return address

    fast = forced(nn.Sequential(model).eval(), torch.randn(1, 2, 50))
    monkeypatch.setattr(region, "Builder", Counted)
    gc.disable()  # large arrays do not make the collector run any sooner
    try:
        for length in range(5000, 5020):
            x = torch.randn(1, 2, length)
            assert_close(fast(x), model(x))
        assert 40_000 < sum(table().nbytes for table in tables if table() is not None) < 400_000
    finally:
        gc.enable()


class TwoInputs(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.between, self.first, self.second = between, conv(), conv()

    def forward(self, x, y):
        z = self.first(x).relu()
        return z * self.second(self.between(x, y) if self.between else y.view(2, 8, 12, 12) if z.size(0) == 2 else y)


@pytest.mark.parametrize(
    ("between", "regions"),
    [
        (lambda x, y: y.transpose(2, 3), 1),
        (lambda x, y: y.cumsum(1), 1),
        (lambda x, y: x.cumsum_(1), 2),
        (lambda x, y: torch.rand_like(y), 2),
    ],
)
def test_an_operator_that_needs_nothing_of_a_region_runs_before_it(between, regions):
    model, x, y = TwoInputs(between).eval(), image(), image()
    fast = forced(model, (x, y))
    assert_same(fast, model, x, y)
    assert fast.code.count("= autolayout_native_conv") == regions, fast.code


def test_an_operator_does_not_run_before_the_guard_that_protects_it():
    model = TwoInputs(None).eval()
    assert_same(forced(model, (image(), image())), model, image(3), image(3))
