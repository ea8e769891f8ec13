"""The optimized model and the original have one set of weights, and nothing else in common that either can break."""

import copy
import gc
import pickle
import types
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import autolayout
from autolayout.copies.twin import share_weights
from autolayout.rewrite.module import install, runners
from tests.support import Net, assert_same, conv, forced, image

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
    "no_bias": lambda model: setattr(model.stem[0], "bias", None),
}


@pytest.fixture(scope="module")
def planned():
    return forced(Net().eval(), image())


@pytest.fixture
def pair(planned):
    """An optimized model and its original, without the cost of planning again."""
    model = Net().eval()
    return install(model, [runner.variant for runner in runners(planned)]), model


@pytest.mark.parametrize("side", [0, 1], ids=["optimized", "original"])
@pytest.mark.parametrize("name", RESTRUCTURINGS)
def test_restructuring_one_takes_effect_there_and_spares_the_other(pair, name, side):
    changed, other = pair[side], pair[1 - side]
    twin, untouched = copy.deepcopy(pair[1]), copy.deepcopy(pair[1])
    assert_same(pair[0], twin, image())
    for model in (changed, twin):
        RESTRUCTURINGS[name](model)
    assert_same(changed, twin, image())
    assert_same(other, untouched, image())
    assert list(other.state_dict()) == list(untouched.state_dict())
    assert side == 0 or autolayout.fallbacks(other) == {}


def test_removing_a_parametrization_from_one_spares_the_other():
    for side in (0, 1):
        model = nn.Sequential(parametrizations.weight_norm(conv())).eval()
        twin, both = copy.deepcopy(model), [share_weights(model), model]
        want = twin(x := image())
        parametrize.remove_parametrizations(both[side][0], "weight")
        for each in both:
            torch.testing.assert_close(each(x), want)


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


def test_a_handle_removes_its_hook_from_every_descendant_and_from_no_deep_copy():
    model = Net().eval()
    twin = copy.deepcopy(model)
    handle = model.body.register_forward_hook(negate, with_kwargs=True)
    stranger = share_weights(copy.deepcopy(model))
    fast = forced(model, image())
    plain = autolayout.unwrap(fast)
    assert_same(fast, model, image())
    assert b"autolayout" not in pickle.dumps(handle)
    del model
    gc.collect()
    handle.remove()
    for each in (fast, plain):
        assert not each.body._forward_hooks_with_kwargs
        assert_same(each, twin, image())
    assert stranger.body._forward_hooks


def test_a_hook_added_later_stays_on_its_own_object(pair):
    fast, model = pair
    fast.stem.register_forward_hook(negate, with_kwargs=True)
    assert not model.stem._forward_hooks


def test_state_dict_hooks_get_the_module_at_hand_after_the_original_is_gone():
    model, seen = Net().eval(), []
    for module in (model, model.stem):
        module.register_state_dict_pre_hook(lambda module, *_: seen.append(module))
        module.register_state_dict_post_hook(lambda module, *_: seen.append(module))
        module.register_load_state_dict_pre_hook(lambda module, *_: seen.append(module))
        module.register_load_state_dict_post_hook(lambda module, *_: seen.append(module))
    fast = forced(model, image())
    del model, module
    gc.collect()
    for each in (fast, copy.deepcopy(fast), autolayout.unwrap(fast)):
        seen.clear()
        each.load_state_dict(each.state_dict())
        assert [seen.count(each), seen.count(each.stem), len(seen)] == [4, 4, 8]


def test_functions_and_helpers_reach_the_new_modules_and_report_to_their_authors():
    model, outputs = Net(), {}
    layers, names = [model.stem], {model.body: "body"}
    model.first = lambda: layers[0]
    model.helper = types.SimpleNamespace(stages={"first": model.stem})
    model.config = types.SimpleNamespace(gain=1)
    model.body.register_forward_hook(lambda module, args, output: outputs.update({names[module]: output}))
    twin = share_weights(model)
    twin(image())
    assert twin.first() is twin.helper.stages["first"] is twin.stem is not model.stem
    assert twin.config is model.config and list(outputs) == ["body"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_scripted_submodule_is_left_alone():
    model = nn.Sequential(conv(), nn.BatchNorm2d(8), conv())
    twin = copy.deepcopy(model)
    model[1] = torch.jit.script(model[1])
    fast = forced(model, image())
    assert model[1].num_batches_tracked == 0 and model[1].weight.grad is None
    assert_same(fast, twin, image())


def test_neither_keeps_the_other_alive(planned):
    model = Net().eval()
    fast = install(model, [runner.variant for runner in runners(planned)])
    assert_same(fast, model, image())
    references = [weakref.ref(model), weakref.ref(fast)]
    del model
    gc.collect()
    assert references[0]() is None
    del fast
    gc.collect()
    assert references[1]() is None
