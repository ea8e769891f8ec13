import gc

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import autolayout
from autolayout import private
from autolayout.rewrite.module import runners
from tests.support import Net, assert_fast, assert_same, conv, forced, image, operators, optimized_pair


def step(**options):
    def edit(model):
        for parameter in model.parameters():
            parameter.grad = torch.ones_like(parameter)
        torch.optim.Adam(model.parameters(), 0.05, **options).step()

    return edit


def rebind(change):
    return lambda model: setattr(model.body[0].weight, "data", change(model.body[0].weight.data))


WEIGHT_EDITS = {
    "data": lambda model: model.stem[0].weight.data.neg_(),
    "statistics": lambda model: model.stem[1].running_var.mul_(4),
    "state_dict": lambda model: model.state_dict()["body.0.bias"].add_(1),
    "load": lambda model: model.load_state_dict({k: v * 2 for k, v in model.state_dict().items()}),
    "assign": lambda model: model.load_state_dict({k: v * 2 for k, v in model.state_dict().items()}, assign=True),
    "foreach": step(foreach=True),
    "fused": step(fused=True),
    "rebind": rebind(lambda data: -data),
    "new_parameter": lambda model: setattr(model.body[0], "weight", nn.Parameter(-model.body[0].weight)),
    "numpy": lambda model: model.stem[0].weight.detach().numpy().fill(0.1),
}
OTHER_EDITS = {
    "transposed": rebind(lambda data: data.transpose(2, 3)),
    "attribute": lambda model: setattr(model.stem[1], "eps", 2.0),
    "submodule": lambda model: model.stem.__setitem__(2, nn.Tanh()),
    "mode": lambda model: model.stem[1].train(),
    "hook": lambda model: model.body[0].register_forward_hook(lambda module, args, output: -output),
    "forward": lambda model: setattr(model.body, "forward", torch.neg),
    "prune": lambda model: prune.l1_unstructured(model.body[0], "weight", 0.5),
}


@pytest.mark.filterwarnings("ignore::autolayout.FallbackWarning")
@pytest.mark.parametrize("name", [*WEIGHT_EDITS, *OTHER_EDITS])
def test_an_edit_takes_effect_on_the_next_call(name):
    fast, twin = optimized_pair(Net().eval(), image())
    assert_same(fast, twin, image())
    for model in (fast, twin):
        (WEIGHT_EDITS | OTHER_EDITS)[name](model)
    assert_same(fast, twin, image())
    if name in WEIGHT_EDITS:
        assert_fast(fast)


def test_an_earlier_numpy_view_and_shared_memory_are_never_cached():
    model = Net().eval()
    view = model.stem[0].weight.detach().numpy()
    model.body.share_memory()
    fast = forced(model, image())
    with pytest.warns(autolayout.FallbackWarning, match="3 layers.*without cached weights"):
        assert_same(fast, model, image())
    view *= -1
    model.body[0].weight.data.neg_()
    assert_same(fast, model, image())
    assert model.body[0].weight.is_shared()


@pytest.mark.filterwarnings("ignore::autolayout.FallbackWarning")
def test_memory_that_belongs_to_numpy_is_never_cached():
    model = Net().eval()
    owner = model.stem[0].weight.detach().numpy().copy()
    model.stem[0].weight.data = torch.from_numpy(owner)
    fast = forced(model, image())
    for _ in range(2):
        assert_same(fast, model, image())
        owner *= -1


@pytest.mark.parametrize("mmap", [False, True])
def test_weights_from_torch_load_are_cached_and_watched(tmp_path, mmap):
    torch.save(Net().eval(), tmp_path / "net.pt")
    model = torch.load(tmp_path / "net.pt", weights_only=False, mmap=mmap)
    fast = forced(model, image())
    for _ in range(2):
        assert_same(fast, model, image())
        with torch.no_grad():
            assert operators(fast, image())["aten::batch_norm"] == 0
        model.stem[0].weight.data.neg_()


def test_two_models_over_one_weight_both_see_a_write():
    model = Net().eval()
    both = [forced(model, image()) for _ in range(2)]
    for _ in range(2):
        for fast in both:
            assert_same(fast, model, image())
        model.stem[0].weight.data.neg_()


def test_steady_state_rebuilds_nothing_and_one_edit_rebuilds_one_layer():
    fast = forced(Net().eval(), image())

    @torch.no_grad()
    def rebuilds():
        fast(image())
        return next(runners(fast)).emitted.cache.rebuilds

    first = rebuilds()
    assert rebuilds() == first >= 3
    fast.stem[0].bias.data.add_(1)
    assert rebuilds() == first + 1


def test_no_mark_is_left_behind():
    model = Net().eval()

    def marked():
        return any(map(private.is_marked, model.parameters()))

    fast = forced(model, image())
    assert not marked()
    assert_same(fast, fast, image())
    assert marked()
    fast.train()
    assert not marked()
    assert_same(fast.eval(), fast, image())
    del fast
    gc.collect()
    assert not marked()


def test_without_the_cache_a_raw_pointer_is_seen():
    model = nn.Sequential(conv(), conv()).eval()
    alias = torch.from_dlpack(model[0].weight.detach())
    fast = forced(model, image(), cache_weights=False)
    assert_same(fast, model, image())
    alias.neg_()
    assert_same(fast, model, image())
    assert_fast(fast)
    assert autolayout.report_of(fast).plan["cached_weight_bytes"] == 0
