"""An optimized model follows its weights, wherever they lie and whoever writes to them."""

import copy
import pickle
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.optim.optimizer import _global_optimizer_post_hooks

import autolayout
from tests.support import (
    Between,
    Net,
    assert_close,
    assert_fast,
    assert_same,
    conv,
    forced,
    image,
    operators,
    optimized_pair,
    runners,
)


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


def by_dlpack(weight, folder):
    return torch.from_dlpack(weight.detach())


def numpy_view(weight, folder):
    return weight.detach().numpy()


def owned_by_numpy(weight, folder):
    owner = weight.detach().numpy().copy()
    weight.data = torch.from_numpy(owner)
    return owner


def mapped_twice(weight, folder):
    weight.detach().numpy().tofile(folder / "weight")
    weight.data = torch.from_file(str(folder / "weight"), shared=True, size=weight.numel()).view_as(weight)
    return np.memmap(folder / "weight", np.float32)


def mapped_by_load(weight, folder):
    torch.save(weight.detach(), folder / "weight.pt")
    weight.data = torch.load(folder / "weight.pt", mmap=True)
    return weight.detach()


def in_a_flat_buffer(weight, folder):
    flat = torch.cat([torch.ones(3), weight.detach().flatten()])
    weight.data = flat[3:].view_as(weight)
    return flat


@pytest.mark.filterwarnings("error::autolayout.FallbackWarning")
@pytest.mark.parametrize(
    "share", [by_dlpack, numpy_view, owned_by_numpy, mapped_twice, mapped_by_load, in_a_flat_buffer]
)
def test_any_memory_is_cached_and_followed_and_stays_where_it_is(share, tmp_path):
    model = Net().eval()
    weight = model.stem[0].weight
    alias = share(weight, tmp_path)
    address = weight.data_ptr()
    fast = forced(model, image())
    assert_same(fast, model, image())
    before = weight.detach().clone()
    alias *= -1
    assert_same(fast, model, image())
    with torch.no_grad():
        assert operators(fast, image())["aten::batch_norm"] == 0
    assert torch.equal(weight, -before) and weight.data_ptr() == address


def negate(tensor):
    tensor.numpy()[...] *= -1


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_write_by_another_process():
    model = Net().eval().share_memory()
    fast = forced(model, image())
    assert_same(fast, model, image())
    writer = torch.multiprocessing.get_context("fork").Process(target=negate, args=(model.body[0].weight.data,))
    writer.start()
    writer.join()
    assert writer.exitcode == 0
    assert_same(fast, model, image())
    assert_fast(fast)


@torch.no_grad()
def test_an_untraced_call_that_writes_to_a_later_layer():
    written = []

    @torch.library.custom_op("autolayout_tests::load_next_layer", mutates_args=())
    def load_next_layer(x: torch.Tensor) -> torch.Tensor:
        for weight in written:
            weight.data = -weight.data
        return x.clone()

    load_next_layer.register_fake(torch.empty_like)
    operator = torch.ops.autolayout_tests.load_next_layer
    model, x = Between(lambda x: operator(x)).eval(), image()
    fast = forced(model, x)
    fast(x)
    for _ in range(3):
        written.append(model.last.weight)
        got = fast(x)
        written.clear()
        assert_close(got, model(x))
    assert fast.code.count("= autolayout_refresh_weights") == 2
    assert_fast(fast)


@torch.no_grad()
def test_calls_after_writes_that_raced_with_another_thread():
    model, x = Net().eval(), image()
    fast, stop = forced(model, x), threading.Event()

    @torch.no_grad()
    def serve():
        while not stop.is_set():
            fast(x)

    server = threading.Thread(target=serve)
    server.start()
    try:
        for _ in range(30):
            model.body[0].weight.data.neg_()
            assert_close(fast(x), model(x))
    finally:
        stop.set()
        server.join()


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


def test_no_weight_is_marked_and_no_optimizer_hook_is_added():
    model, hooks = Net(64).eval(), len(_global_optimizer_post_hooks)
    assert_same(forced(model, image(channels=64)), model, image(channels=64))
    assert not any(map(torch._C._is_cow_tensor, model.parameters()))
    assert len(_global_optimizer_post_hooks) == hooks


def test_without_the_cache_a_raw_pointer_is_seen():
    model = nn.Sequential(conv(), conv()).eval()
    alias = torch.from_dlpack(model[0].weight.detach())
    fast = forced(model, image(), cache_weights=False)
    assert_same(fast, model, image())
    alias.neg_()
    assert_same(fast, model, image())
    assert_fast(fast)
    assert autolayout.report_of(fast).plan["cached_weight_bytes"] == 0


@pytest.fixture(scope="module")
def frozen():
    return forced(Net().eval(), image(), cache_weights="frozen")


def doubled(model):
    return {name: tensor * 2 for name, tensor in model.state_dict().items()}


def load_through_a_parent(model):
    parent = nn.Sequential(model)
    parent.load_state_dict(doubled(parent))


REFRESHES = {
    "load": lambda model: model.load_state_dict(doubled(model)),
    "load_a_part": lambda model: model.stem.load_state_dict(doubled(model.stem)),
    "load_a_parent": load_through_a_parent,
    "assign": lambda model: model.load_state_dict(doubled(model), assign=True),
    "to": lambda model: model.stem.half().float(),
}


@pytest.mark.filterwarnings("error::autolayout.FallbackWarning")
@pytest.mark.parametrize("name", REFRESHES)
def test_a_frozen_pickle_is_cached_in_shared_memory_and_refreshes(frozen, name):
    def rebuilds():
        return sum(runner.cache.rebuilds for runner in runners(fast) if runner.cache is not None)

    fast = pickle.loads(pickle.dumps(frozen)).share_memory()
    twin = copy.deepcopy(autolayout.unwrap(fast))
    for _ in range(3):  # a pickle traces its model again in its first calls
        assert_same(fast, twin, image())
    first = rebuilds()
    assert_same(fast, twin, image())
    assert rebuilds() == first > 0
    for model in (fast, twin):
        REFRESHES[name](model)
    assert_same(fast, twin, image(), tolerance=1e-5)
    assert_fast(fast)


@torch.inference_mode()
def test_a_frozen_cache_follows_a_load_into_weights_that_count_no_versions():
    model = Net().eval()
    fast = forced(model, image(), cache_weights="frozen")
    for _ in range(2):
        assert_same(fast, model, image())
        load_through_a_parent(fast)
    assert_fast(fast)


def serve(fast, x, want):
    torch.set_num_threads(1)
    with torch.no_grad():
        for _ in range(2):
            assert_close(fast(x), want)
    assert fast.stem[0].weight.is_shared() and any(runner.nbytes() for runner in runners(fast))
    assert_fast(fast)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_a_frozen_model_in_a_worker(frozen, start):
    fast, x = copy.deepcopy(frozen).share_memory(), image()
    want = autolayout.unwrap(fast)(x).detach()
    worker = torch.multiprocessing.get_context(start).Process(target=serve, args=(fast, x, want), daemon=True)
    worker.start()
    worker.join(120)
    assert worker.exitcode == 0


class Anchored(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.anchors, self.kernel = conv(), torch.randn(144), torch.randn(8, 8, 1, 1)

    def forward(self, x):
        return torch.cumsum(nn.functional.conv2d(self.conv(x), self.kernel).flatten(2), 2) - self.anchors


@torch.no_grad()
def test_kernels_are_rebuilt_only_for_a_replaced_tensor_that_they_read():
    model = Anchored().eval()
    fast = forced(model, image())
    fast(image())
    emitted = next(runners(fast)).emitted
    for _ in range(3):
        model.anchors = torch.randn(144)
        assert_same(fast, model, image())
    assert next(runners(fast)).emitted is emitted
    model.anchors, model.kernel = torch.randn(144), torch.randn(8, 8, 1, 1)
    assert_same(fast, model, image())
    assert next(runners(fast)).emitted is not emitted
    assert_fast(fast)
