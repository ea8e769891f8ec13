"""``torch.compile(fast)`` keeps the plan, and follows whatever the original follows."""

import collections
import copy
import dataclasses
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.backends.debugging import aot_eager
from torch.utils.checkpoint import checkpoint

from autolayout import private
from tests.support import (
    Between,
    Net,
    assert_close,
    assert_fast,
    assert_same,
    conv,
    forced,
    image,
    norm,
    operators,
    optimized_pair,
)

GAIN = 1.0


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


class Compiled:
    """A compiled callable that tells which operations each graph holds. ``aot`` also makes the graphs functional."""

    def __init__(self, model, aot=False, **options):
        self.model, self.aot, self.graphs = model, aot, []
        # Lightning, once imported, deep-copies these arguments.
        self.function = torch.compile(
            model, backend=lambda *args: self.backend(*args), **{"fullgraph": True, **options}
        )

    def backend(self, module, examples):
        self.graphs.append([getattr(node.target, "__name__", node.target) for node in module.graph.nodes])
        return aot_eager(module, examples) if self.aot else module.forward

    def __getattr__(self, name):
        return getattr(self.model, name)

    def __call__(self, *args, **kwargs):
        return self.function(*args, **kwargs)

    @property
    def kept_the_plan(self):
        """Whether the latest graph has our operators, and none of torch's convolutions."""
        return "conv2d" not in self.graphs[-1] and any(name.startswith("region") for name in self.graphs[-1])


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last, self.gain = nn.Sequential(conv(), norm(), nn.SiLU()), conv(), 1.0

    def forward(self, x, scale=2.0, shift=0):
        y = self.first(x).cumsum(2).erf() * self.gain * GAIN
        return self.last(y if y.shape[2] < 20 else -y) * scale + shift


@pytest.mark.parametrize("training", [False, True])
def test_kernels_become_operators_and_the_rest_is_compiled(training):
    fast, twin = optimized_pair(Gated().train(training), image())
    compiled = Compiled(fast, aot=True)
    for x in (image(), image(3, size=9), image(4, size=10)):
        assert_same(compiled, twin, x)
        for parameter in (*fast.parameters(), *twin.parameters()):
            parameter.data.mul_(0.9)
    assert len(compiled.graphs) == 2
    assert "erf" in compiled.graphs[-1] and any(name.startswith("region") for name in compiled.graphs[-1])
    assert training or compiled.kept_the_plan


def test_the_operators_run_the_plans_kernels():
    fast, x = forced(Net().eval(), image()), image()
    compiled = Compiled(fast, aot=True)
    with torch.no_grad():
        compiled(x), fast(x)
        seen, eager = operators(compiled, x), operators(fast, x)
    for name in ("aten::conv2d", "aten::batch_norm", "autolayout::native_region"):
        assert seen[name] == eager[name]


def test_a_size_that_takes_another_branch():
    fast, twin = optimized_pair(Gated().eval(), image())
    compiled = Compiled(fast, dynamic=True)
    for size in (12, 24, 13):
        assert_same(compiled, twin, image(size=size))
    assert ["conv2d" in graph for graph in compiled.graphs] == [False, True]


def test_a_guard_between_two_kernels():
    fast, twin = optimized_pair(Between(lambda x: x.relu() if x.shape[2] < 20 else x.tanh()).eval(), image())
    compiled = Compiled(fast, dynamic=True)
    for size in (12, 24, 13):
        assert_same(compiled, twin, image(size=size))
    assert ["conv2d" in graph for graph in compiled.graphs] == [False, True]


def test_other_layouts_and_arguments():
    fast, twin = optimized_pair(Gated().eval(), (image(), 2.0, 0))
    compiled = Compiled(fast)
    assert_same(compiled, twin, image().contiguous(memory_format=torch.channels_last))
    assert compiled.kept_the_plan
    for scale, shift in ((3.0, 2), (4.0, 3), (5.0, 4)):
        assert_same(compiled, twin, image(1), scale, shift=shift)
        assert compiled.kept_the_plan


def _replace_layer(model):
    torch.manual_seed(3)
    model.last = conv().eval()


CHANGES = {
    "attribute": (lambda model: setattr(model, "gain", 0.5), False),
    "mode": (lambda model: model.first[1].train(), False),
    "hook": (lambda model: model.last.register_forward_hook(lambda module, args, output: -output), False),
    "activation": (lambda model: model.first.__setitem__(2, nn.Tanh()), False),
    "layer": (_replace_layer, True),
    "parameter": (lambda model: setattr(model.last, "weight", nn.Parameter(-model.last.weight)), True),
    "storage": (lambda model: setattr(model.last.weight, "data", -model.last.weight.data), True),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_followed(name):
    change, keeps_the_graph = CHANGES[name]
    fast, twin = optimized_pair(Gated().eval(), image())
    compiled = Compiled(fast)
    assert_same(compiled, twin, image())
    assert compiled.kept_the_plan
    change(fast), change(twin)
    assert_same(compiled, twin, image())
    assert len(compiled.graphs) == (1 if keeps_the_graph else 2)


def test_a_global_is_followed_there_and_back(monkeypatch):
    fast, twin = optimized_pair(Gated().eval(), image())
    compiled = Compiled(fast)
    for gain in (1.0, 3.0, 1.0):
        monkeypatch.setitem(globals(), "GAIN", gain)
        assert_same(compiled, twin, image())
    assert len(compiled.graphs) == 2


class Parent(nn.Module):
    def __init__(self, child, before):
        super().__init__()
        self.child, self.before, self.calls = child, before, []
        self.train(child.training)

    def forward(self, x):
        self.before(self)
        return self.child(x.tanh()).softmax(1)


def _set_global(parent):
    global GAIN
    GAIN = 2.0


BEFORE = {
    "nothing": (lambda parent: None, True),
    "its own state": (lambda parent: parent.calls.append(0), True),
    "a weight": (lambda parent: parent.child.last.weight.mul_(0.5), True),
    "an attribute": (lambda parent: setattr(parent.child, "gain", 0.5), False),
    "a global": (_set_global, False),
}


@pytest.mark.parametrize("name", BEFORE)
def test_a_parent_that_changes_something_first(name, monkeypatch):
    monkeypatch.setitem(globals(), "GAIN", 1.0)
    before, keeps_the_plan = BEFORE[name]
    fast, twin = optimized_pair(Gated().eval(), image())
    compiled = Compiled(Parent(fast, before), aot=True)
    assert_same(compiled, Parent(twin, before), image())
    assert compiled.kept_the_plan == keeps_the_plan


@torch.no_grad()
def test_a_model_that_is_compiled_by_itself_passes_no_weights_and_still_follows_them():
    fast, twin = optimized_pair(Gated().eval(), image())
    compiled = Compiled(fast, aot=True)
    for change in (lambda m: None, lambda m: m.last.weight.mul_(2), lambda m: m.last.bias.data.add_(1)):
        change(fast), change(twin)
        assert_same(compiled, twin, image())
    assert len(compiled.graphs) == 1 and compiled.kept_the_plan
    assert not any("parameters" in name for name in compiled.graphs[0])


def test_a_weight_that_is_written_after_the_call_is_read_before():
    fast, twin = optimized_pair(Gated().eval(), image())
    x = image()

    @torch.no_grad()
    def step(model):
        result = model(x)
        model.last.weight.zero_()
        return result

    compiled = Compiled(step, aot=True)
    assert_close(compiled(fast), step(twin))
    assert any("parameters" in name for name in compiled.graphs[0])


def test_two_models_keep_their_own_weights():
    for _ in range(2):
        fast, twin = optimized_pair(Between(nn.ReLU()).eval(), image())
        for model in (fast, copy.deepcopy(fast)):
            assert_same(compiled := Compiled(model), twin, image())
            assert compiled.kept_the_plan


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = Between(nn.ReLU()), Between(nn.ReLU())

    def forward(self, x):
        y = self.first(x)
        return self.last(y if y.mean() > -9 else -y)


@pytest.mark.skipif(torch.__version__ < "2.12", reason="its Dynamo looks through the stand-in of a submodule")
def test_submodules_keep_their_plans_around_a_graph_break():
    model = Branching().eval()
    fast, twin = optimized_pair(model, image())
    assert_same(compiled := Compiled(fast, fullgraph=False), twin, image())
    assert not any("conv2d" in graph for graph in compiled.graphs) and compiled.kept_the_plan
    torch.compiler.reset()
    assert_same(compiled := Compiled(model, fullgraph=False), twin, image())
    assert not any(name.startswith("region") for graph in compiled.graphs for name in graph)


def test_a_graph_that_runs_hooks_shows_the_models_own_code():
    model, seen = Between(nn.ReLU()).eval(), []
    model.first.register_forward_hook(lambda module, args, output: seen.append(output))
    fast = forced(model, x := image())
    with torch.no_grad():
        want = model(x)
        seen.clear()
        assert_close(Compiled(fast)(x), want)
    assert len(seen) == 1


Pair = collections.namedtuple("Pair", "a b")


@dataclasses.dataclass
class Output(collections.OrderedDict):
    a: torch.Tensor
    b: torch.Tensor

    def __post_init__(self):
        self["a"] = self.a


@dataclasses.dataclass
class Plain:
    a: torch.Tensor
    b: torch.Tensor


class Returns(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.conv, self.kind = conv(), kind

    def forward(self, batch):
        y = self.conv(batch["images"][0])
        return self.kind(a=y, b=y[:, :2])


@pytest.mark.parametrize("kind", [dict, Pair, Plain, Output])
def test_containers(kind):
    batch = {"images": [image()], "name": "a"}
    fast, twin = optimized_pair(Returns(kind).eval(), (batch,))
    with torch.no_grad():
        got, want = (compiled := Compiled(fast))(batch), twin(batch)
    assert type(got) is kind and compiled.kept_the_plan
    assert_close(*[vars(each) if kind in (Plain, Output) else each for each in (got, want)])
    assert kind is not Output or list(got) == ["a"]


class Writes(nn.Module):
    """Reads one tensor from outside the kernels twice, and writes through a view of a result."""

    def __init__(self):
        super().__init__()
        self.first, self.second = conv(), conv()

    def forward(self, x):
        y = F.relu(x.sin(), inplace=True)
        z = self.first(y)
        part = z[:, :4]
        out = self.second(z)
        out += x.sin()
        part.mul_(2)
        return out, z.clone(), x.sin()


def test_writes_in_place():
    fast, twin = optimized_pair(Writes().eval(), image())
    assert_same(compiled := Compiled(fast, aot=True), twin, image())
    assert compiled.kept_the_plan


def test_autocast_inside_the_compiled_function():
    fast, twin = optimized_pair(Net().eval(), image(), autocast=torch.bfloat16)

    def under_autocast(model, x):
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
            return model(x)

    compiled, x = Compiled(under_autocast, aot=True), image()
    assert_close(compiled(fast, x), under_autocast(twin, x), 5e-2)
    assert "region" in compiled.graphs[-1]


class Depthwise(nn.Module):
    """Has kernels in training on every machine. Its second branch gets no gradient."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(conv(8, 16, 1), norm(16), nn.ReLU(), conv(16, 16, groups=16), norm(16), nn.ReLU())
        self.unused = nn.Sequential(conv(16, 16, groups=16), norm(16))

    def forward(self, x):
        y = self.body(x)
        return y, self.unused(y).detach()


def test_training_with_hooks_two_forward_passes_and_a_kept_graph():
    fast, twin = optimized_pair(Depthwise(), image())
    compiled, batches, seen = Compiled(fast), (image(), image()), []
    for model in (compiled, twin):
        calls = []
        model.body[4].weight.register_hook(lambda grad: calls.append(grad) or grad * 2)  # noqa: B023
        loss = sum(model(x)[0].square().mean() for x in batches)
        loss.backward(retain_graph=True)
        loss.backward()
        seen.append([calls, [parameter.grad for parameter in model.parameters()], list(model.buffers())])
    assert_close(*seen)
    assert "region_forward" in compiled.graphs[-1]


@pytest.mark.parametrize("inside", [False, True])
def test_a_checkpoint(inside):
    fast, twin = optimized_pair(nn.Sequential(conv(groups=8), nn.GroupNorm(2, 8), nn.ReLU(), conv(groups=8)), image())
    compiled = Compiled((lambda x: checkpoint(fast, x, use_reentrant=False)) if inside else fast, aot=True)
    x = image()
    (compiled(x) if inside else checkpoint(compiled, x, use_reentrant=False)).square().sum().backward()
    twin(x).square().sum().backward()
    assert_close(*[[parameter.grad for parameter in model.parameters()] for model in (fast, twin)], 1e-3)


def test_a_second_derivative_is_refused():
    compiled, x = Compiled(forced(Depthwise(), image())), image().requires_grad_()
    with pytest.raises(RuntimeError, match="create_graph"):
        torch.autograd.grad(compiled(x)[0].sum(), x, create_graph=True)


def test_a_step_frees_what_it_saved():
    from autolayout.rewrite.compiled.operators import _Tape

    compiled = Compiled(forced(Depthwise(), image()), aot=True)
    output = compiled(image())[0]
    tapes = [weakref.ref(each) for each in gc.get_objects() if type(each) is _Tape]
    output.sum().backward()
    assert tapes and not any(tape() for tape in tapes)


@pytest.mark.slow
@pytest.mark.parametrize("training", [False, True])
def test_inductor(training):
    fast, twin = optimized_pair(Gated().train(training), image())
    compiled = torch.compile(fast, fullgraph=True)
    for x in (image(), image(3, size=9)):
        assert_same(compiled, twin, x)
    assert any(name.startswith("autolayout::region") for name in operators(assert_same, compiled, twin, x))


def test_a_region_can_take_a_tensor_that_is_made_from_sizes():
    model = Between(lambda x: x * torch.linspace(0, 1, x.shape[3]) + 1).eval()
    fast, twin = optimized_pair(model, image())
    compiled = Compiled(fast)
    assert_same(compiled, twin, image())
    assert compiled.kept_the_plan


def test_a_model_that_asks_whether_it_is_being_compiled_keeps_its_plan():
    fast, twin = optimized_pair(Between(lambda x: x + 0 if torch.compiler.is_compiling() else x).eval(), image())
    compiled = Compiled(fast)
    assert_same(compiled, twin, image())
    assert compiled.kept_the_plan


def test_dynamos_first_run_in_a_process_is_no_change_of_state(monkeypatch):
    for name in ("__init__", "__setstate__"):
        monkeypatch.setattr(nn.Module, name, private.before_dynamo(getattr(nn.Module, name)))
    monkeypatch.setattr(nn.Module, "___needs_generation_tag_patch", True, raising=False)
    fast, twin = optimized_pair(Between(lambda x: x * len(F.relu.__name__)).eval(), image())
    compiled = Compiled(fast)
    assert_same(compiled, twin, image())
    assert compiled.kept_the_plan and nn.Module.__init__.__name__ != "__init__"


def test_a_model_that_makes_a_module_gets_a_graph_after_dynamo_has_run():
    Compiled(conv())(image())
    assert_fast(forced(Between(lambda x: nn.ReLU()(x)).eval(), image()))
