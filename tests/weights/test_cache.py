"""The weight cache by itself: it follows every write, on any memory, whatever happens during a refresh."""

import ctypes
import os
import signal
import sys
import threading

import pytest
import torch
from torch import nn

from autolayout import devices
from autolayout.weights.cache import WeightCache
from autolayout.weights.prepacked import PrepackedWeight


def doubling(mode=True, before=lambda: None, after=lambda: None, reads_copy=True):
    """A weight, a cache that holds twice its value, and a function that reads that as a graph would."""
    layer = nn.Linear(4, 4)

    def derive(weight):
        before()
        value = (weight if reads_copy else layer.weight) * 2
        after()
        return value

    cache = WeightCache(layer, mode)
    prepacked = cache.sections[0].add(PrepackedWeight(derive, [("", lambda: layer.weight)]))

    def read():
        cache()
        with torch.no_grad():
            return prepacked()

    return layer.weight, cache, read


def once(action):
    pending = [action]
    return lambda: pending and pending.pop()()


def is_cached(read):
    return read() is read()


def test_a_write_through_a_raw_pointer():
    weight, cache, read = doubling()
    address = weight.data_ptr()
    assert read().any() and is_cached(read)
    ctypes.memset(address, 0, weight.nbytes)
    assert not read().any() and is_cached(read) and cache.rebuilds == 2


def test_the_same_bytes_at_another_address_are_not_derived_again():
    weight, cache, read = doubling()
    first = read()
    weight.data = weight.data.clone()
    assert read() is first
    weight.data.neg_()
    assert torch.equal(read(), -first) and cache.rebuilds == 2


@pytest.mark.parametrize("reads_copy", [True, False])
def test_a_write_during_a_derivation_that_is_undone_later(reads_copy):
    weight, _, read = doubling(before=once(lambda: weight.data.neg_()), reads_copy=reads_copy)
    read()
    weight.data.neg_()
    assert torch.equal(read(), weight * 2) and is_cached(read)


def test_a_write_that_is_undone_within_the_derivation():
    weight, _, read = doubling(before=once(lambda: weight.data.neg_()), after=once(lambda: weight.data.neg_()))
    read()
    assert torch.equal(read(), weight * 2) and is_cached(read)


def test_a_write_at_the_end_of_a_derivation():
    weight, _, read = doubling(after=once(lambda: weight.data.zero_()))
    assert read().any()
    assert not read().any()


def interrupted(function, nth):
    """Raise KeyboardInterrupt at the nth line that the cache runs. Returns whether it got that far."""
    lines = iter(range(nth))

    def trace(frame, event, argument):
        if f"autolayout{os.sep}weights" not in frame.f_code.co_filename:
            return None
        if event == "line" and next(lines, None) is None:
            raise KeyboardInterrupt
        return trace

    outer = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(outer)
        torch.set_grad_enabled(True)
    return False


@pytest.mark.parametrize("undone", [False, True])
@pytest.mark.parametrize("changes", [1, 2])  # the second makes it stop caching
def test_an_interrupted_refresh_leaves_nothing_stale(changes, undone, monkeypatch):
    monkeypatch.setattr("autolayout.weights.cache.REBUILDING", threading.RLock())  # a trace function can leave it held
    for nth in range(10_000):
        weight, cache, read = doubling()
        for _ in range(changes):
            read()
            weight.data.neg_()
        if not interrupted(cache, nth):
            break
        if undone:
            weight.data.neg_()
        assert torch.equal(read(), weight * 2), nth
    assert 20 < nth < 9_999


@pytest.mark.parametrize("mode", [True, "frozen"])
def test_a_storage_that_was_freed_is_not_read(mode):
    weight, cache, read = doubling(mode)
    weight.data = torch.randn(2048, 2048)  # large enough to go back to the system
    kept = read() / 2
    weight.untyped_storage().resize_(0)
    cache()
    assert cache.nbytes() == 0
    weight.untyped_storage().resize_(kept.nbytes)
    weight.data.copy_(-kept)
    assert torch.equal(read(), -2 * kept) and is_cached(read)


def test_weights_that_keep_changing_are_not_cached_until_they_stop():
    weight, cache, read = doubling()
    for _ in range(20):
        weight.data.add_(1)
        assert torch.equal(read(), weight * 2)
    assert cache.rebuilds == 2 and not is_cached(read)
    for _ in range(4):
        read()
    assert is_cached(read) and cache.rebuilds == 3
    weight.data.neg_()
    assert torch.equal(read(), weight * 2)


@pytest.mark.parametrize("period", [2, 5, 20])
def test_weights_that_change_every_few_calls_are_seldom_derived(period):
    weight, cache, read = doubling()
    for call in range(400):
        if call % period == 0:
            weight.data.add_(1)
        assert torch.equal(read(), weight * 2)
    assert cache.rebuilds <= 5


def test_weights_that_seldom_change_are_always_cached():
    weight, _, read = doubling()
    for _ in range(4):
        weight.data.add_(1)
        assert all(is_cached(read) for _ in range(20))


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


@pytest.mark.parametrize("inference", [False, True])
def test_a_frozen_cache_sees_a_write_in_place_and_a_move(inference):
    with torch.inference_mode(inference), torch.no_grad():
        weight, cache, read = doubling("frozen")
        first = read()
        weight.neg_()
        assert torch.equal(read(), -first)
        cache.clear()
        read()
        weight.data = -weight
        assert torch.equal(read(), first) and is_cached(read)


class Accelerator(devices.Device):
    capturing, waits = False, 0

    def is_capturing(self):
        return self.capturing

    def synchronize_stream(self):
        assert not self.capturing
        self.waits += 1

    synchronize = synchronize_stream


@pytest.fixture
def accelerator(monkeypatch):
    device = Accelerator(torch.device("cpu"))
    monkeypatch.setattr(devices, "of", lambda _: device)
    return device


def test_on_an_accelerator_every_call_derives_and_none_waits(accelerator):
    weight, cache, read = doubling()
    for accelerator.capturing in (False, True, False):
        weight.data.neg_()
        assert torch.equal(read(), weight * 2) and not is_cached(read)
    cache.clear()
    assert accelerator.waits == 0


def test_what_a_graph_captured_from_a_frozen_cache_stays_alive_and_follows_a_refresh(accelerator):
    weight, cache, read = doubling("frozen")
    cached = read()
    accelerator.capturing = True
    assert read() is cached
    accelerator.capturing = False
    weight.data.neg_()
    cache.clear()
    assert read() is not cached and cache.is_captured
    assert torch.equal(cached, weight * 2)


def test_a_capture_records_the_derivation_of_a_frozen_value_that_is_out_of_date(accelerator):
    weight, _, read = doubling("frozen")
    read()
    with torch.no_grad():
        weight.neg_()
    accelerator.capturing = True
    assert torch.equal(read(), weight * 2) and not is_cached(read)
    accelerator.capturing = False
    assert is_cached(read)
