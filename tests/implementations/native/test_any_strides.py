"""The kernels that take any strides, and the views between them, against torch."""

import inspect
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given
from hypothesis import strategies as st
from torch import fx

from autolayout.core.layout import order_of, to_layout
from autolayout.implementations.native import library
from autolayout.implementations.native.ops import assembly, attention, pointwise, reductions
from autolayout.implementations.native.planner import executable, views
from autolayout.implementations.native.planner.region import Region, RegionStep
from autolayout.implementations.native.planner.strided import Computed
from autolayout.layers.rules import kind
from tests.implementations.native.test_kernels import assert_like, examples, one_thread  # noqa: F401

pytestmark = pytest.mark.skipif(library.why_unavailable() is not None, reason=str(library.why_unavailable()))
PLANNERS = {**pointwise.PLANNERS, **reductions.PLANNERS, **attention.PLANNERS, **assembly.PLANNERS}
seeds = st.integers(0, 1 << 16)
poisons = st.sampled_from([None, None, None, math.nan, math.inf, -math.inf])
sizes = st.sampled_from([1, 2, 3, 4, 6, 8, 17, 33])
shapes = st.lists(sizes, min_size=1, max_size=4).filter(lambda shape: math.prod(shape) < 40_000)


class Run:
    """A function of tensors as one region. Each kernel's result gets the strides that torch gave it."""

    def __init__(self, function, *tensors):
        graph, self.declined, self.kernels = fx.Graph(), [], []
        tracer = fx.proxy.GraphAppendingTracer(graph)
        graph.output(function(*[fx.Proxy(graph.placeholder(f"x{at}"), tracer) for at in range(len(tensors))]).node)
        interpreter = fx.Interpreter(torch.nn.Module(), garbage_collect_values=False, graph=graph)
        self.want = interpreter.run(*tensors)
        numbers = {node: index for index, node in enumerate(graph.nodes)}
        calls = [node for node in graph.nodes if node.op.startswith("call")]
        steps = [
            self.step(node, tuple(map(numbers.get, node.all_input_nodes)), interpreter.env[node]) for node in calls
        ]
        torch.set_num_threads(1 + torch.initial_seed() % 3)
        executable.shared_arenas().clear()  # so that a sanitizer sees the arena's exact size
        with pytest.MonkeyPatch.context() as patch:
            find = library.function_address
            patch.setattr(library, "function_address", lambda name: self.kernels.append(name) or find(name))
            (self.got,) = Region(len(tensors), steps, [numbers[graph.output_node().args[0]]])(*tensors)
        torch.set_num_threads(1)

    def step(self, node, operands, real):
        view, name = views.step_for(node, operands), {"truediv": "div"}.get(kind(node), kind(node))
        order = order_of(real.shape, real.stride()) if name in PLANNERS else None

        def plan(builder, weights, *values):
            args, kwargs = views.argument_maker(node)(values)
            result = PLANNERS[name](builder, *args, **kwargs)
            return Computed(result.numbers, order, result.scores)

        def run(*values):
            self.declined.append(name)
            return view.run(*values) if order is None else to_layout(view.run(*values), order)

        return RegionStep(operands, view.plan if order is None else plan, run)

    def check(self, may_decline=False):
        assert may_decline or not self.declined
        assert_like(self.got, self.want)
        assert all(
            a == b for a, b, n in zip(self.got.stride(), self.want.stride(), self.want.shape, strict=True) if n > 1
        )
        return self


def tensor(shape, seed, poison=None):
    """With its axes in any order, and perhaps with gaps."""
    torch.manual_seed(seed)
    order, gaps = torch.randperm(len(shape)).tolist(), seed % 3 == 0
    x = torch.randn([shape[axis] + gaps for axis in order]).permute([order.index(a) for a in range(len(shape))])
    x = x[(slice(int(gaps), None),) * len(shape)]
    if poison is not None:
        x[tuple(torch.randint(size, ()) for size in shape)] = poison
    return x


def factors(draw, count):
    shape = []
    while count > 1 and len(shape) < 4:
        shape.append(draw(st.sampled_from([size for size in range(1, count + 1) if count % size == 0])))
        count //= shape[-1]
    return [*shape, count]


def a_move(draw, shape, first):
    """A view or a rearrangement that leaves the axes before ``first`` alone."""
    axis = draw(st.integers(first, len(shape) - 1))
    order, size, before = draw(st.permutations(range(first, len(shape)))), shape[axis], (slice(None),) * axis
    new = [*shape[:first], *factors(draw, math.prod(shape[first:]))]
    start, step = draw(st.integers(0, size - 1)), draw(st.integers(1, 3))
    moves = [
        lambda x: x.permute(*range(first), *order),
        lambda x: x.reshape(new),
        lambda x: x.permute(*range(first), *order).reshape(new),
        lambda x: x.contiguous().view(new),
        lambda x: x[(*before, slice(start, None, step))],
        lambda x: x[(*before, start, None)],
        lambda x: x.chunk(step, axis)[-1],
        lambda x: x.unsqueeze(axis).expand(*shape[:axis], step, *shape[axis:]).flatten(axis, axis + 1),
        lambda x: torch.cat([x, x.narrow(axis, start, 1) * 3], axis),
        lambda x: torch.stack([x, x + 1], axis).unbind(axis)[step % 2],
        lambda x: x.roll((step, -start), (axis, first)) if axis != first else x.roll(step, axis),
        lambda x: F.pad(x, [0, 0] * (len(shape) - 1 - axis) + [step, start % 2], value=1.5),
        lambda x: x + x.sum(axis, keepdim=True) / size,
        lambda x: x * 1,
    ]
    return draw(st.sampled_from(moves))


@examples(400)
@given(st.data(), st.sampled_from([1, 1, 2, 4]), shapes, st.booleans(), seeds)
def test_chains_of_views_give_torchs_values_and_strides(data, batch, shape, mixes_images, seed):
    x = y = tensor([batch, *shape], seed)
    moves = []
    for _ in range(data.draw(st.integers(1, 5))):
        assume(y.dim() > 1 and y.numel() < 200_000)
        moves.append(a_move(data.draw, y.shape, 0 if mixes_images else 1))
        y = moves[-1](y)

    def chain(x):
        x = x * 2
        for move in moves:
            x = move(x)
        return x

    Run(chain, x).check(may_decline=mixes_images and batch > 1)


def test_outputs_share_memory_as_torchs_do():
    x = torch.randn(2, 6, 5)
    run = Run(lambda x: (x * 2).transpose(1, 2)[:, 1:, 2], x).check()
    assert run.got.storage_offset() == run.want.storage_offset() and run.kernels == ["al_elementwise"]
    run = Run(lambda x: x[1, 2:].t(), x).check()
    assert run.got.data_ptr() == run.want.data_ptr() and not run.kernels


ARITHMETIC = [
    lambda a, b, c: a * b + c,
    lambda a, b, c: torch.addcmul(a, b, c) - a / (b.abs() + 1),
    lambda a, b, c: torch.maximum(a, b).neg() * torch.minimum(b, c).square(),
    lambda a, b, c: (a.pow(2) + 1).rsqrt() + (b * b + 2).sqrt().reciprocal() + c.pow(3),
    lambda a, b, c: torch.add(a.clamp_min(0.1), b.clamp_max(0.2), alpha=3) * torch.rsub(c.exp(), 2),
    lambda a, b, c: ((((((((((a + b) * c + 1) * a + 2) * 0.1 + b) * 0.2 - c) * 0.3 + a) * 0.4 - b) + 5) * c) - 6) * 7,
]


@examples(250)
@given(
    st.data(), st.sampled_from(ARITHMETIC), st.one_of(shapes, st.tuples(sizes, st.integers(1, 5000))), poisons, seeds
)
def test_arithmetic_with_any_broadcasting(data, function, shape, poison, seed):
    def smaller():
        return [size if data.draw(st.booleans()) else 1 for size in shape][data.draw(st.integers(0, len(shape))) :]

    operands = tensor(shape, seed, poison), tensor(smaller(), seed + 1), tensor(smaller(), seed + 2)
    Run(function, *operands).check()


def test_neighbouring_operations_are_one_pass():
    x, gain = torch.randn(2, 40, 24), torch.randn(24)
    assert Run(lambda x, gain: (x + torch.addcmul(gain, gain, x * x)) / 3, x, gain).check().kernels == [
        "al_elementwise"
    ]


def test_exp_over_its_whole_range():
    x = torch.cat([torch.linspace(-110, 95, 4001), torch.tensor([math.nan, math.inf, -math.inf])])
    torch.testing.assert_close(Run(lambda x: x.exp(), x).got, x.exp(), rtol=1e-6, atol=3e-45, equal_nan=True)


@pytest.mark.parametrize("function", [torch.sin, torch.cos])
def test_sin_and_cos_over_their_whole_range(function):
    zeros, odd = torch.arange(-5400, 5400) * (math.pi / 2), torch.tensor([math.nan, math.inf, -math.inf, -0.0, 1e-40])
    x = torch.cat([torch.linspace(-9000, 9000, 20001), zeros, torch.logspace(-30, 38, 500), odd])
    got = Run(lambda x: function(x), x).got
    torch.testing.assert_close(got, function(x.double()).float(), rtol=1e-6, atol=1e-13, equal_nan=True)


@examples(60)
@given(shapes, seeds, poisons)
def test_masks_select(shape, seed, poison):
    x, mask = tensor(shape, seed, poison), tensor(shape[seed % len(shape) :], seed + 1) > 0
    Run(lambda x, mask: torch.where(mask, x, 2.0) + x.masked_fill(mask, -3.0), x, mask).check()


REDUCTIONS = [
    lambda x, axes, keep: x.sum(axes, keep),
    lambda x, axes, keep: x.mean(axes, keep),
    lambda x, axes, keep: x.amax(axes, keep),
    lambda x, axes, keep: torch.linalg.vector_norm(x, 2, axes, keep),
    lambda x, axes, keep: (x + 100).var(axes, False, keep),
    lambda x, axes, keep: x.std(axes, correction=0, keepdim=keep),
    lambda x, axes, keep: (x * 30).softmax(axes[0]),
    lambda x, axes, keep: F.normalize(x, dim=axes[0]),
]
long_shapes = st.permutations([5, 70, 300]) | st.permutations([2, 9000])


@examples(300)
@given(st.data(), st.sampled_from(REDUCTIONS), st.integers(1, 3), shapes | long_shapes, st.booleans(), poisons, seeds)
def test_reductions_over_any_axes(data, function, batch, shape, keepdim, poison, seed):
    axes = data.draw(st.lists(st.integers(batch > 1, len(shape)), min_size=1, unique=True))
    x = tensor([batch, *shape], seed, poison)
    Run(lambda x: function(x * 2 if seed % 2 else x, axes, keepdim), x).check(may_decline=poison is not None)


lengths = st.integers(1, 20) | st.integers(1, 220)


@examples(150)
@given(st.lists(st.integers(1, 3), max_size=2), lengths, lengths | st.just(300), lengths, poisons, seeds)
def test_products_of_matrices(leading, rows, depth, columns, poison, seed):
    left, right = (
        tensor([*leading, rows, depth], seed, poison),
        tensor([*leading[seed % 2 :], depth, columns], seed + 1),
    )
    assert "al_matmul" in Run(lambda a, b: a @ b, left, right).check().kernels


@pytest.mark.parametrize("equation", ["bhid,bhjd->bhij", "bihd,bjhd->bhji", "bcxy,bnc->bnyx", "bij, jk -> bik"])
def test_einsum(equation):
    length = dict(zip("bhijdcxynk", (2, 3, 5, 7, 4, 6, 3, 9, 20, 11), strict=True))
    letters = equation.split("->")[0].replace(" ", "").split(",")
    operands = [tensor([length[letter] for letter in own], seed) for seed, own in enumerate(letters)]
    Run(lambda a, b: torch.einsum(equation, a, b), *operands).check()


heads = st.tuples(st.integers(1, 3), st.integers(1, 3), lengths, lengths, sizes, sizes)


def attention_inputs(shape, seed, poison=None):
    batch, count, queries, keys, depth, width = shape
    sides = (queries, depth), (keys, depth), (keys, width)
    return [
        tensor([batch, count, *side], seed + at, poison if at == seed % 3 else None) for at, side in enumerate(sides)
    ]


@examples(200)
@given(heads, st.sampled_from(["plain", "causal", "bias", "mask", "padding", "grouped"]), poisons, seeds)
def test_scaled_dot_product_attention(shape, form, poison, seed):
    (q, k, v), (batch, count, queries, keys, *_) = attention_inputs(shape, seed, poison), shape
    options = {"is_causal": form == "causal", "scale": 0.3 if seed % 2 else None, "enable_gqa": form == "grouped"}
    masks = {
        "bias": [tensor([count, queries, keys], seed) * 5],
        "mask": [tensor([batch, 1, queries, keys], seed) > 0.8],  # which hides every key from some queries
        "padding": [torch.zeros(batch, 1, 1, keys).masked_fill(tensor([batch, 1, 1, keys], seed) > 0, -math.inf)],
    }
    if form == "grouped":
        q = q.repeat(1, 2, 1, 1) + torch.randn(2 * count, 1, 1)
    run = Run(lambda *operands: F.scaled_dot_product_attention(*operands, **options), q, k, v, *masks.get(form, []))
    assert run.check(may_decline=poison is not None).kernels[0] == "al_attention"


BY_HAND = [
    lambda q, k, v, bias, mask: (q @ k.transpose(-1, -2) / 3).softmax(-1) @ v,
    lambda q, k, v, bias, mask: (bias + (q @ k.transpose(-1, -2)) * bias).softmax(dim=3) @ v,
    lambda q, k, v, bias, mask: ((q @ k.transpose(2, 3))[None] + bias)[0].masked_fill(mask, -1e9).softmax(-1) @ v,
    lambda q, k, v, bias, mask: torch.einsum("bhij,bhjd->bhid", torch.einsum("bhid,bhjd->bhij", q, k).softmax(-1), v),
]


@examples(100)
@given(heads, st.sampled_from(BY_HAND), seeds)
def test_attention_that_is_written_by_hand_stores_no_scores(shape, function, seed):
    bias, mask = tensor(shape[1:4], seed), tensor(shape[2:4], seed) > -0.5
    kernels = Run(function, *attention_inputs(shape, seed), bias, mask).check().kernels
    assert kernels[0] == "al_attention" and set(kernels[1:]) <= {"al_elementwise"}, inspect.getsource(function)


def test_a_fully_masked_row_that_is_written_by_hand_gives_nan():
    (q, k, v), mask = attention_inputs((2, 2, 9, 7, 4, 4), 1), torch.arange(9)[:, None].expand(9, 7) == 3
    run = Run(lambda q, k, v, mask: (q @ k.mT).masked_fill(mask, -math.inf).softmax(-1) @ v, q, k, v, mask)
    assert run.check(may_decline=True).got[:, :, 3].isnan().all()


def test_attention_needs_memory_that_is_linear_in_the_length():
    q = torch.randn(1, 1, 3000, 8)
    run = Run(lambda q: (q @ q.transpose(2, 3)).softmax(-1) @ q, q).check()
    assert run.kernels == ["al_attention"] and all(len(arena) < 100_000 for arena in executable.shared_arenas())
