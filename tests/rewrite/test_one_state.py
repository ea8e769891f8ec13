"""The optimized model and the original have one state, and the original still works without autolayout."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import autolayout
from tests.support import Net, assert_close, assert_same, conv, forced, image, runners, with_variants

pytestmark = pytest.mark.filterwarnings("ignore::autolayout.FallbackWarning")


def offload(layer):
    weight = layer.weight
    layer.weight = absent = nn.Parameter(weight.to("meta"))
    layer.register_forward_pre_hook(lambda module, args: setattr(module, "weight", nn.Parameter(-weight.detach())))
    layer.register_forward_hook(lambda module, *_: setattr(module, "weight", absent))


class Negated(nn.Module):
    def forward(self, weight):
        return -weight


RESTRUCTURINGS = {
    "prune": lambda model: prune.l1_unstructured(model.stem[0], "weight", 0.5),
    "prune_norm": lambda model: prune.l1_unstructured(model.stem[1], "weight", 0.5),
    "parametrize": lambda model: parametrize.register_parametrization(model.stem[0], "weight", Negated()),
    "parametrize_buffer": lambda model: parametrize.register_parametrization(model.stem[1], "running_mean", Negated()),
    "offload": lambda model: offload(model.stem[0]),
    "mode": lambda model: model.train(),
    "head": lambda model: setattr(model, "head", nn.Identity()),
    "appended": lambda model: model.body.append(nn.Tanh()),
    "hook": lambda model: model.stem.register_forward_hook(lambda module, args, output: -output),
    "root_hook": lambda model: model.register_forward_hook(lambda module, args, output: -output),
    "method": lambda model: setattr(model, "forward", lambda x: x + 1),
    "whole_dict": lambda model: setattr(model, "__dict__", {**vars(model), "features": lambda x: x.repeat(1, 2, 1, 1)}),
    "no_bias": lambda model: setattr(model.stem[0], "bias", None),
}


@pytest.fixture(scope="module")
def planned():
    return forced(Net().eval(), image())


@pytest.fixture
def pair(planned):
    """An optimized model and its original, without the cost of planning again."""
    model = Net().eval()
    return with_variants(model, [runner.variant for runner in runners(planned)]), model


@pytest.mark.parametrize("side", [0, 1], ids=["optimized", "original"])
@pytest.mark.parametrize("name", RESTRUCTURINGS)
def test_restructuring_one_restructures_both(pair, name, side):
    twin = copy.deepcopy(pair[1])
    assert_same(pair[0], twin, image())
    for model in (pair[side], twin):
        RESTRUCTURINGS[name](model)
    for model in pair:
        assert_same(model, twin, image())
        assert list(model.state_dict()) == list(twin.state_dict())


@pytest.mark.parametrize("side", [0, 1], ids=["optimized", "original"])
def test_the_root_is_parametrized_and_restored_through_either(side):
    model = conv().eval()
    twin, both = copy.deepcopy(model), [forced(model, image()), model]
    for each in (both[side], twin):
        parametrize.register_parametrization(each, "weight", Negated())
    for each in (*both, copy.deepcopy(both[0])):
        assert torch.equal(each.weight, twin.weight)
        assert_same(each, twin, image())
    for each in (both[1 - side], twin):
        parametrize.remove_parametrizations(each, "weight")
    assert type(model) is nn.Conv2d and isinstance(both[0], torch.fx.GraphModule)
    for each in both:
        assert_same(each, twin, image())


REPLACEMENTS = {
    "parameter": lambda model: setattr(model.stem[0], "weight", nn.Parameter(-model.stem[0].weight)),
    "buffer": lambda model: setattr(model.stem[1], "running_var", model.stem[1].running_var * 3),
    "assign": lambda model: model.load_state_dict({k: v * 2 for k, v in model.state_dict().items()}, assign=True),
}


@pytest.mark.parametrize("side", [0, 1], ids=["optimized", "original"])
@pytest.mark.parametrize("name", REPLACEMENTS)
def test_a_tensor_that_is_replaced_on_one_is_replaced_on_both(pair, name, side):
    fast, model = pair
    twin = copy.deepcopy(model)
    assert_same(fast, twin, image())
    for each in (pair[side], twin):
        REPLACEMENTS[name](each)
    assert_same(fast, twin, image())
    assert_same(model, twin, image())
    assert list(map(id, fast.parameters())) == list(map(id, model.parameters()))
    assert autolayout.fallbacks(fast) == {}


def test_converting_the_original_converts_every_copy(pair):
    fast, model = pair
    plain = autolayout.unwrap(fast)
    assert_same(fast, model, image())
    model.double()
    assert plain.stem[1].running_mean is model.stem[1].running_mean
    assert_same(fast, model, image().double())


def negate(module, args, kwargs, output):
    return -output


def test_a_handle_removes_its_hook_from_both_and_from_no_deep_copy():
    model = Net().eval()
    twin = copy.deepcopy(model)
    handle = model.body.register_forward_hook(negate, with_kwargs=True)
    fast = forced(model, image())
    stranger = copy.deepcopy(fast)
    assert_same(fast, model, image())
    handle.remove()
    assert_same(fast, twin, image())
    assert stranger.body._forward_hooks


class Storing(Net):
    __slots__ = ("gain",)

    def forward(self, x):
        self.losses += [x.mean()]  # which keeps the model in Python
        self.last = self.features(x) * self.gain
        return self.last


def storing():
    model = Storing().eval()
    model.losses, model.gain = [], 1.0
    return model


@torch.no_grad()
def test_what_forward_stores_and_what_the_caller_holds_are_shared():
    model = storing()
    losses, fast = model.losses, forced(model, image())
    with autolayout.coverage() as seen:
        output = fast(x := image())
    assert model.last is output and len(losses) == 1 and fast.losses is losses
    assert seen.optimized == seen.total == 3
    model.gain = 3.0
    assert_close(fast(x), 3 * output)


@torch.no_grad()
def test_the_original_runs_its_own_code_although_its_submodules_have_graphs():
    model = storing()
    fast = forced(model, image())
    fast(image())
    with autolayout.coverage() as seen:
        model(image()), fast.body(image(channels=16))
    assert (seen.optimized, seen.total) == (0, 5)


def test_an_attribute_set_through_the_class_of_the_optimized_model_reaches_both():
    model = type("Scaled", (Net,), {"gain": 1.0, "forward": lambda self, x: self.stem(x) * self.gain})().eval()
    fast, x = forced(model, image()), image()
    with torch.no_grad():
        once = fast(x)
        type(fast).gain = 2.0
        assert_close([fast(x), model(x)], [once * 2] * 2)


class Outer(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.last = Net(), nn.Sequential(parametrizations.weight_norm(nn.Linear(10, 4)))

    def forward(self, x):
        scores = self.inner(x)
        return self.last(scores) if bool(scores.sum() < 1e9) else scores


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@torch.no_grad()
def test_the_original_still_copies_pickles_scripts_and_replicates_without_us():
    model, x = Outer().eval(), image()
    fast = forced(model, x)
    want = fast(x)
    assert "forward" in vars(model.inner)
    copied = copy.deepcopy(model)
    assert_close(copied(x), want)
    copied.inner.head.weight.zero_()
    copied.last[0].parametrizations.weight.original0.zero_()
    assert_close(copied(x), model.last[0].bias.expand(2, 4))
    stored = pickle.dumps(model.inner)
    assert b"autolayout" not in stored and vars(pickle.loads(stored)).keys() == vars(Net()).keys()
    assert_close(torch.jit.script(model.inner)(x), model.inner(x))
    replica = model.inner._replicate_for_data_parallel()
    assert replica.forward.__self__ is replica


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_scripted_submodule_is_left_alone():
    model = nn.Sequential(conv(), nn.BatchNorm2d(8), conv())
    twin = copy.deepcopy(model)
    model[1] = torch.jit.script(model[1])
    fast = forced(model, image())
    assert model[1].num_batches_tracked == 0 and model[1].weight.grad is None
    assert_same(fast, twin, image())


def test_the_original_does_not_keep_the_plans_alive():
    model = storing()
    fast = forced(model, image())
    with torch.no_grad():
        fast(image())
    references = [weakref.ref(fast), weakref.ref(next(runners(fast)))]
    del fast
    gc.collect()
    assert [reference() for reference in references] == [None, None]
