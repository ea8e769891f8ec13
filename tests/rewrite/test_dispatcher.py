"""Calls that mean the same as the sample keep the fast path. The others run the model's own code, and say why."""

import copy
import functools
import itertools
import os
import pickle
import signal
import threading
import time
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import autolayout
from autolayout.rewrite import fallbacks, relayout
from autolayout.rewrite.coverage import coverage
from autolayout.rewrite.plan_table import table_of
from tests.support import Between, assert_close, assert_same, conv, forced, image, norm, optimized_pair, runners

pytestmark = pytest.mark.filterwarnings("error::autolayout.FallbackWarning")


def assert_runs_fast(fast, twin, *args, **kwargs):
    """The two agree, and the twin made the only convolution calls that were not in a graph."""
    with coverage() as seen:
        assert_same(fast, twin, *args, **kwargs)
    assert seen.optimized * 2 == seen.total > 0, seen


def warning_of(fast, call):
    table_of(fast).log.warn = True
    with pytest.warns(autolayout.FallbackWarning) as caught:
        call()
    return str(caught[0].message)


def last(tensor):
    return tensor.contiguous(memory_format=torch.channels_last)


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = conv(), conv()

    def forward(self, x, timestep, scale=1.0, mask=None, *, mode="add", size=(1, 1), **extra):
        h = self.first(x) * scale
        h = h + timestep if mode == "add" else h * timestep
        for value in extra.values():
            h = h * 2 + value
        return self.last(h if mask is None else h * mask) * size[0]


@pytest.fixture(scope="module")
def denoisers():
    return optimized_pair(Denoiser().eval(), (image(), 3), kwargs={"mode": "add", "scale": 0.5})


@pytest.mark.parametrize(
    ("args", "kwargs"),
    [
        ((), {"scale": 0.5, "timestep": 3, "mode": "add"}),
        ((981, 7.5), {}),
        ((0,), {}),
        ((3, 0.5, None), {"size": tuple([1, 1])}),
        ((3,), {"mask": None, "mode": "add"}),
    ],
)
def test_other_spellings_and_numbers_keep_the_fast_path(denoisers, args, kwargs):
    assert_runs_fast(*denoisers, image(), *args, **kwargs)


@pytest.mark.parametrize(
    ("args", "kwargs", "words"),
    [
        ((3,), {"mode": "mul"}, "argument mode is 'mul', but in the sample it was 'add'"),
        ((0.5,), {}, "argument timestep is a float, but in the sample it was an int"),
        ((3,), {"size": (2, 2)}, "argument size is a tuple of 2, but in the sample it was left at (1, 1)"),
        ((3, 1.0, image()), {}, "argument mask is a 4-D float32 tensor on cpu, but in the sample it was left at None"),
        ((3,), {"shift": 1.0}, "argument shift is a float, but in the sample it was not passed"),
    ],
)
def test_a_warning_names_the_argument_both_values_and_a_remedy(denoisers, args, kwargs, words):
    message = warning_of(denoisers[0], lambda: assert_same(*denoisers, image(), *args, **kwargs))
    assert words in message and "autolayout.record" in message


def test_a_call_that_the_original_rejects_is_rejected(denoisers):
    with torch.no_grad(), pytest.raises(TypeError, match="multiple values"):
        warning_of(denoisers[0], lambda: denoisers[0](image(), 3, timestep=3))


def test_the_order_of_undeclared_keywords_counts():
    fast, twin = optimized_pair(Denoiser().eval(), (image(), 3), kwargs={"a": 1.0, "b": 5.0})
    assert_runs_fast(fast, twin, image(), 3, a=2.0, mode="add", b=5.0)
    assert "b, a" in warning_of(fast, lambda: assert_same(fast, twin, image(), 3, b=5.0, a=1.0))


def test_a_decorator_that_reads_a_keyword_sees_how_it_was_passed():
    def doubles_unless_told(forward):
        @functools.wraps(forward)
        def wrapper(*args, **kwargs):
            return forward(*args, **kwargs) * (2 if kwargs.get("boost", True) else 1)

        return wrapper

    class Model(nn.Sequential):
        @doubles_unless_told
        def forward(self, x, boost=False):
            return self[0](x)

    fast, twin = optimized_pair(Model(conv()).eval(), image(), kwargs={"boost": False})
    assert_runs_fast(fast, twin, x=image(), boost=False)
    warning_of(fast, lambda: assert_same(fast, twin, image()))
    assert_same(fast, twin, image(), False)


def test_an_object_that_a_graph_cannot_take_matters_only_if_the_code_can_read_it():
    class Model(nn.Sequential):
        def forward(self, x, generator=None, options=None):
            return self[0](x) * (lambda: 1 if options is None else 2)()

    fast, twin = optimized_pair(Model(conv()).eval(), image(), kwargs={"generator": None})
    assert_runs_fast(fast, twin, image(), generator=torch.Generator())
    assert "set as 'options'" in warning_of(fast, lambda: assert_same(fast, twin, image(), options=set()))


def test_a_branch_on_a_number_names_both_values():
    class Model(nn.Sequential):
        def forward(self, x, level):
            return self[0](x) if level > 2 else -self[0](x)

    fast, twin = optimized_pair(Model(conv()).eval(), (image(), 5))
    assert "level is 1, and the sample's 5" in warning_of(fast, lambda: assert_same(fast, twin, image(), 1))


class Coder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = conv(), conv()

    def decode(self, z, negate=False):
        return self.decoder(-z if negate else z)

    def forward(self, x):
        return self.decode(self.encoder(x))


@torch.no_grad()
def test_methods_and_kinds_of_call_coexist_also_in_a_pickle():
    model, x = Coder().eval(), image()
    calls = [lambda m: m(x), lambda m: m.decode(x), lambda m: m.decode(x, negate=True)]
    with autolayout.record(model) as recording:
        wanted = [call(model) for call in calls]
    fast = pickle.loads(pickle.dumps(forced(model, recording)))
    assert_close([call(fast) for call in calls], wanted)
    assert sorted(r.variant.program.method for r in runners(fast) if r.module is autolayout.unwrap(fast)) == [
        "decode",
        "decode",
        "forward",
    ]
    with coverage() as seen:
        assert_close([call(fast) for call in calls], wanted)
    assert seen.optimized == seen.total == 4


# Memory layouts


class Outputs(nn.Module):
    """Its results follow the input's layout, ignore it, and write to a buffer in training."""

    def __init__(self, rate=0.0):
        super().__init__()
        self.first, self.norm, self.last, self.rate = conv(), norm(), conv(), rate

    def forward(self, x):
        h = F.dropout(self.norm(self.first(x)).relu(), self.rate, self.training)
        return self.last(h), h.contiguous() * 2, h.flatten(2).transpose(1, 2), x + 1


@pytest.mark.parametrize("training", [False, True])
def test_a_channels_last_input_gives_the_originals_strides_from_the_first_call(training):
    fast, twin = optimized_pair(Outputs().train(training), image())
    for x in (last(image()), image(), last(image(3, size=7)), last(image(1)), image().transpose(2, 3)):
        assert_runs_fast(fast, twin, x)


def test_a_graph_that_draws_random_numbers_learns_a_layout_from_its_first_call():
    fast, twin = optimized_pair(Outputs(rate=0.5), image())
    with coverage() as seen:
        assert_same(fast, twin, last(image()))
    assert "first call in which tensors may have other memory layouts" in str(seen)
    assert_runs_fast(fast, twin, last(image()))


def test_a_view_that_the_layout_forbids_raises_as_in_the_original():
    fast, twin = optimized_pair(Between(lambda h: h.view(h.shape[0], -1).view(h.shape)).eval(), image())
    for model in (fast, twin):
        with torch.no_grad(), pytest.raises(RuntimeError, match="view size is not compatible"):
            model(last(image()))


def test_a_model_that_was_converted_before():
    fast, twin = optimized_pair(Outputs().eval().to(memory_format=torch.channels_last), image())
    for x in (image(), last(image())):
        assert_runs_fast(fast, twin, x)


@pytest.mark.parametrize("training", [False, True])
def test_a_model_that_is_converted_later(training):
    fast, twin = optimized_pair(Outputs().train(training), image())
    for layout in (torch.contiguous_format, torch.channels_last, torch.contiguous_format, torch.channels_last):
        for model in (fast, twin):
            model.to(memory_format=layout)
            model.last.weight.data.mul_(1.5)
        assert_runs_fast(fast, twin, image())


@torch.no_grad()
def test_an_edit_of_the_graph_holds_in_another_layout():
    fast, twin = optimized_pair(nn.Sequential(conv()).eval(), image())
    output, x = fast.graph.output_node(), last(image())
    with fast.graph.inserting_before(output):
        output.args = (fast.graph.call_function(torch.neg, output.args),)
    fast.recompile()
    assert_close(fast(x), -twin(x))


def test_layouts_are_bounded_and_are_not_pickled():
    fast, twin = optimized_pair(nn.Sequential(conv()).eval(), image(size=8))
    orders = list(itertools.permutations(range(4)))[: relayout.MAX_LAYOUTS + 2]
    for order in orders[:-1]:
        assert_runs_fast(fast, twin, image(8, size=8).permute(order))
    assert "too many" in warning_of(fast, lambda: assert_same(fast, twin, image(8, size=8).permute(orders[-1])))
    assert_runs_fast(fast, twin, image())
    assert len(list(runners(copy.deepcopy(fast)))) == 1


# What a graph cannot see in its arguments


def test_an_attribute_of_the_input_is_read_on_each_call():
    class Model(nn.Sequential):
        def forward(self, x):
            return self[0](x) * getattr(x, "gain", 1.0)

    fast, twin = optimized_pair(Model(conv()).eval(), image())
    x = image()
    x.gain = 3.0
    with torch.no_grad():
        assert "attribute 'gain' as 'x'" in warning_of(fast, lambda: assert_close(fast(x), twin(x)))


class Writer(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = conv(), conv()
        self.register_buffer("state", image())

    def forward(self, x, y):
        h = self.first(y) + self.first(self.state)
        x.mul_(2)
        return self.last(y) + self.last(self.state) + h


@pytest.mark.parametrize(
    ("make", "shared"),
    [
        (lambda model, x: (x[:2], x[2:]), None),
        (lambda model, x: (x[:2], x[1:3]), "arguments x and y"),
        (lambda model, x: (x[:2], torch.from_numpy(x.numpy())[:2]), "arguments x and y"),
        (lambda model, x: (model.state, x[:2]), "argument x and the model's state"),
    ],
)
@torch.no_grad()
def test_a_write_is_seen_through_an_argument_that_shares_memory(make, shared):
    fast, twin = optimized_pair(Writer().eval(), (image(), image()))
    x = image(4)

    def compare():
        assert_close(fast(*make(fast, x.clone())), twin(*make(twin, x.clone())))

    if shared is None:
        compare()
    else:
        assert f"{shared} share memory" in warning_of(fast, compare)


# Gradients


def gradients(output, inputs):
    return torch.autograd.grad(output.square().mean(), list(inputs))


@pytest.fixture(scope="module")
def trainable():
    return optimized_pair(Between(nn.Sequential(nn.InstanceNorm2d(8), nn.Tanh())), image())


def test_a_users_saved_tensor_hooks_get_the_originals_tensors(trainable):
    def step(model):
        pack, unpack = lambda t: (t.view(-1).clone(), t.shape), lambda p: p[0].view(p[1])
        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            return gradients(model(x), model.parameters())

    x = image()
    assert "saved-tensor hooks" in warning_of(trainable[0], lambda: assert_close(*map(step, trainable)))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_checkpointing_keeps_the_fast_path(trainable, reentrant, layout):
    x, results = image().contiguous(memory_format=layout), []
    for model in trainable:
        leaf = x.clone().requires_grad_()
        with coverage() as seen:
            checkpoint(lambda x, model=model: model(model(x)), leaf, use_reentrant=reentrant).square().mean().backward()
        assert seen.optimized == (seen.total if model is trainable[0] else 0) and seen.total >= 6
        results.append(leaf.grad)
    assert_close(*results)


@pytest.mark.filterwarnings("ignore::autolayout.FallbackWarning")
@pytest.mark.parametrize("counted", ["forward", "half of forward", "backward"])
def test_a_recomputation_takes_the_path_of_its_forward_pass(trainable, counted):
    def run(when, function, *args, **kwargs):
        if when != counted:
            return function(*args, **kwargs)
        with FlopCounterMode(display=False):
            return function(*args, **kwargs)

    def step(model):
        first = [True]

        def twice(x):
            return model(run("half of forward" if first and first.pop() else "", model, x))

        output = run("forward", checkpoint, twice, x, use_reentrant=False)
        model.zero_grad()
        for _ in range(2):
            run("backward", output.square().mean().backward, retain_graph=True)
        return [weight.grad for weight in model.parameters()]

    x, table_of(trainable[0]).log.warn = image(), False
    assert_close(*map(step, trainable))


def test_a_frozen_model_passes_gradients_to_whatever_starts_to_need_them():
    prompt = torch.zeros(8, 1, 1)
    model = Between(nn.Tanh()).eval().requires_grad_(False)
    plain, other = forced(model, image()), copy.deepcopy(model)
    other.middle.register_forward_hook(lambda module, args, output: output + prompt)
    hooked, x = forced(other, image()), image()
    plain(x)
    prompt.requires_grad_()
    warning_of(hooked, lambda: assert_close(gradients(hooked(x), [prompt]), gradients(other(x), [prompt])))
    for tensor in (x, model.first.weight):
        tensor.requires_grad_()
        warning_of(plain, lambda t=tensor: assert_close(gradients(plain(x), [t]), gradients(model(x), [t])))
        tensor.requires_grad_(False)


def test_a_layer_that_is_unfrozen_in_training_gets_its_gradient():
    model = nn.Sequential(conv(), norm().eval(), nn.ReLU(), conv())
    model[:2].requires_grad_(False)
    fast, twin = optimized_pair(model, image())
    for each in (fast, twin):
        each.requires_grad_(True)
    assert_runs_fast(fast, twin, image())


# MONAI's MetaTensor


def meta_image(name, batch=False):
    tensor = pytest.importorskip("monai.data").MetaTensor(image(), affine=torch.rand(4, 4), meta={"name": name})
    tensor.is_batch = batch
    return tensor


def assert_same_metadata(got, want):
    assert type(got) is type(want)
    assert_close(got.as_subclass(torch.Tensor), want.as_subclass(torch.Tensor))
    assert_close(vars(got), vars(want))


class Registration(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = conv(), conv()

    def forward(self, moving, fixed):
        a, b = self.first(moving), self.first(fixed)
        return types.SimpleNamespace(outputs=[self.last(a + b), b * a, self.last.bias * 2, *b[:, :4].chunk(2, 1)])


@pytest.mark.parametrize("batch", [False, True])
@torch.no_grad()
def test_each_result_has_the_type_and_metadata_that_monai_gives_it(batch):
    moving, fixed = meta_image("moving", batch), meta_image("fixed", batch)
    fast, twin = optimized_pair(Registration().eval(), (image(), image()))
    for args in ((moving, fixed), (image(), fixed), (last(moving), image())):
        with coverage() as seen:
            outputs = fast(*args).outputs
        assert seen.optimized == seen.total == 3
        for got, want in zip(outputs, twin(*args).outputs, strict=True):
            assert_same_metadata(got, want)


class AsksForAffine(nn.Module):
    def forward(self, h):
        return h * 2 if hasattr(h, "affine") else h


@pytest.mark.parametrize("middle", [AsksForAffine(), lambda h: h * 2 if hasattr(h, "meta") else h, lambda h: h[:1]])
@torch.no_grad()
def test_code_that_depends_on_the_metadata_gets_it(middle):
    x = pytest.importorskip("monai.data").list_data_collate([meta_image("a")[0], meta_image("b")[0]])
    fast, twin = optimized_pair(Between(middle).eval(), image())
    assert "x is a MetaTensor" in warning_of(fast, lambda: assert_same_metadata(fast(x), twin(x)))


# The log


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forked_while_a_thread_counts_a_fallback_can_count_its_own():
    counting = threading.Event()

    class Slow(str):
        def __hash__(self):
            counting.set()
            time.sleep(0.05)
            return 0

    log = fallbacks.FallbackLog()
    log.warn = False
    thread = threading.Thread(target=log.add, args=(fallbacks.Refusal(Slow()),))
    thread.start()
    counting.wait()
    child = os.fork()
    if not child:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(10)
        log.add(fallbacks.Refusal("a reason"))
        os._exit(0)
    thread.join()
    assert os.waitpid(child, 0)[1] == 0


def test_the_log_stays_small_however_many_values_are_passed():
    log = fallbacks.FallbackLog()
    log.warn = False
    for index in range(1000):
        log.add(fallbacks.Refusal(f"argument name is {index}"))
    assert log.counts.total() == 1000 and len(log.counts) == 101
