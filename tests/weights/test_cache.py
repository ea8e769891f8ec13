"""The weight cache follows every write. A frozen one works on any memory."""

import copy
import ctypes
import os
import pickle
import signal
import threading
import warnings

import pytest
import torch
from torch import nn

import autolayout
from autolayout import devices
from autolayout.rewrite.module import runners
from autolayout.weights.cache import WeightCache
from tests.support import Net, assert_close, assert_fast, assert_same, forced, image


def doubling(mode=True, before=lambda: None, after=lambda: None):
    """A weight, a cache that holds twice its value, and a function that reads that as a graph would."""
    layer = nn.Linear(4, 4)

    def derive():
        before()
        value = layer.weight * 2
        after()
        return value

    cache = WeightCache(layer, mode)
    derived = cache.add(derive, [("", lambda: layer.weight)])

    def read():
        cache()
        with torch.no_grad():
            return derived()

    return layer.weight, cache, read


def zero(address, weight):
    ctypes.memset(address, 0, weight.nbytes)


@pytest.fixture
def other_thread():
    done = threading.Event()
    thread = threading.Thread(target=done.wait)
    thread.start()
    yield
    done.set()
    thread.join()


def test_a_write_that_only_bumps_the_version():
    weight, _, read = doubling()
    address = weight.data_ptr()
    assert read().any()
    zero(address, weight)
    torch.autograd.graph.increment_version(weight)
    assert not read().any()


def test_an_optimizer_that_leaves_no_sign():
    weight, _, read = doubling()
    address = weight.data_ptr()

    class Fused(torch.optim.SGD):
        def step(self):
            zero(address, weight)

    assert read().any()
    weight.grad = torch.ones(4, 4)
    Fused([weight]).step()
    assert not read().any()


def test_a_write_through_data_that_was_under_way_during_a_call(other_thread):
    weight, cache, read = doubling()
    alias = weight.data
    address = alias.data_ptr()  # the operator has its pointer
    assert read().any()
    zero(address, weight)
    del alias
    assert not read().any()
    read()
    assert cache.rebuilds == 2


def test_a_write_through_data_that_begins_during_a_derivation(other_thread):
    writes = [lambda: weight.data.zero_()]
    weight, _, read = doubling(after=lambda: writes and writes.pop()())
    assert read().any()
    assert not read().any()


def test_a_derivation_that_asks_for_a_writable_pointer_runs_once(other_thread):
    weight, cache, read = doubling(before=lambda: weight.data_ptr())
    assert read() is read() is read() and cache.rebuilds == 1


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_during_a_derivation():
    deriving, forking = threading.Event(), threading.Event()
    weight, _, read = doubling(before=lambda: deriving.set() or forking.wait())
    thread = threading.Thread(target=read)
    thread.start()
    deriving.wait()
    threading.Timer(0.05, forking.set).start()
    if not (child := os.fork()):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(20)
        weight.data.zero_()
        os._exit(int(read().any()))
    thread.join()
    assert os.waitpid(child, 0)[1] == 0


class Accelerator(devices.Device):
    capturing, waits = False, 0

    def is_capturing(self):
        return self.capturing

    def synchronize_stream(self):
        assert not self.capturing
        self.waits += 1


@pytest.fixture
def accelerator(monkeypatch):
    device = Accelerator(torch.device("cpu"))
    monkeypatch.setattr(devices, "of", lambda _: device)
    return device


def test_a_graph_capture_records_the_derivation(accelerator):
    _, cache, read = doubling()
    cached = read()
    accelerator.capturing = True
    assert read() is not cached and read() is not read()
    accelerator.capturing = False
    assert read() is cached and cache.rebuilds == accelerator.waits == 1


def test_what_a_graph_captured_from_a_frozen_cache_stays_alive_and_follows_a_refresh(accelerator):
    weight, cache, read = doubling("frozen")
    cached = read()
    accelerator.capturing = True
    assert read() is cached
    accelerator.capturing = False
    weight.data.neg_()
    cache.clear()
    assert read() is not cached and cache.is_captured
    assert_close(cached, weight.detach() * 2)


def test_mapped_weights_where_the_system_does_not_list_its_mappings(tmp_path, monkeypatch):
    safetensors = pytest.importorskip("safetensors.torch")
    monkeypatch.setattr("autolayout.weights.cache._private_file_mappings", list)
    safetensors.save_file({"weight": torch.randn(4, 4)}, tmp_path / "weights")
    weight, _, read = doubling()
    weight.data = safetensors.load_file(tmp_path / "weights")["weight"]
    with pytest.warns(autolayout.FallbackWarning, match="mapped from a file.*frozen"):
        assert read() is not read()
    weight, _, read = doubling("frozen")
    weight.data = safetensors.load_file(tmp_path / "weights")["weight"]
    assert read() is read()


def rebuilds(fast):
    return sum(runner.cache.rebuilds for runner in runners(fast) if runner.cache is not None)


@pytest.fixture(scope="module")
def frozen():
    return forced(Net().eval(), image(), cache_weights="frozen")


def doubled(model):
    return {name: tensor * 2 for name, tensor in model.state_dict().items()}


REFRESHES = {
    "load": lambda model: model.load_state_dict(doubled(model)),
    "load_a_part": lambda model: model.stem.load_state_dict(doubled(model.stem)),
    "assign": lambda model: model.load_state_dict(doubled(model), assign=True),
    "to": lambda model: (model.stem[0].weight.data.neg_(), model.to("cpu")),
    "train": lambda model: (model.stem[0].weight.data.neg_(), model.train().eval()),
}


@pytest.mark.parametrize("name", REFRESHES)
def test_a_frozen_pickle_is_cached_in_shared_memory_and_refreshes(frozen, name):
    fast = pickle.loads(pickle.dumps(frozen)).share_memory()
    twin = copy.deepcopy(autolayout.unwrap(fast))
    with warnings.catch_warnings():
        warnings.simplefilter("error", autolayout.FallbackWarning)
        assert_same(fast, twin, image())
        first = rebuilds(fast)
        assert_same(fast, twin, image())
        assert rebuilds(fast) == first > 0
        for model in (fast, twin):
            REFRESHES[name](model)
        assert_same(fast, twin, image())
    assert_fast(fast)


def serve(fast, x, want):
    warnings.simplefilter("error", autolayout.FallbackWarning)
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
