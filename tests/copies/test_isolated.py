"""A throwaway copy can do anything without touching the original, and a fingerprint tells if something did."""

import array
import collections
import dataclasses
import functools
import gc
import io
import itertools
import os
import queue
import random
import threading
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from autolayout.copies.copy_on_write import lending
from autolayout.copies.fingerprint import fingerprint
from autolayout.copies.isolated import clone_tensor, isolated
from autolayout.core.objects import CannotCopy
from tests.support import Net, assert_fast, assert_same, conv, forced, image


class Slotted:
    __slots__ = ("count",)

    def __init__(self):
        self.count = 0


class Log(list):
    pass


@dataclasses.dataclass(frozen=True)
class Frozen:
    seen: list


class Wrapped(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        self = torch.Tensor._make_wrapper_subclass(cls, inner.shape, inner.stride(), dtype=inner.dtype)
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        plain, named = tree_map_only(Wrapped, lambda t: t.inner, (args, kwargs or {}))
        out = op(*plain, **named)
        if op._schema.is_mutable:
            return args[0]
        return Wrapped(out) if op.overloadpacket in (torch.ops.aten.detach, torch.ops.aten.clone) else out


def counter():
    count = 0

    def advance():
        nonlocal count
        count += 1

    return advance, lambda: count


def numbers(start, *rest, step=1, **others):
    yield from itertools.count(start, step)


def chain_of(length):
    node = types.SimpleNamespace(next=None, count=0)
    for _ in range(length):
        node = types.SimpleNamespace(next=node)
    return node


def bump_last(node):
    while node.next is not None:
        node = node.next
    return bump(node)


def bump(holder):
    holder.count += 1
    return holder.count


def local():
    state = threading.local()
    state.count = 0
    return state


def grown(container):
    container.append(1)
    return len(container)


# How to make some state, and how to use it so that each use gives another result.
STATES = {
    "count": (itertools.count, next),
    "cycle": (lambda: itertools.cycle([1, 2, 3]), next),
    "list_iterator": (lambda: iter([1, 2, 3]), next),
    "loader": (lambda: iter(torch.utils.data.DataLoader(range(9))), lambda batches: int(next(batches))),
    "map": (lambda: map(float, numbers(0)), next),
    "generator": (lambda: numbers(5, 6, step=2, unused=1), next),
    "expression": (lambda: (n * 2 for n in range(9)), next),
    "bound_next": (lambda: itertools.count().__next__, lambda take: take()),
    "nonlocal": (counter, lambda pair: pair[0]() or pair[1]()),
    "default": (lambda: lambda seen=[]: grown(seen), lambda function: function()),
    "partial": (lambda: functools.partial(grown, []), lambda function: function()),
    "slots": (Slotted, bump),
    "deep": (lambda: chain_of(2000), bump_last),
    "thread_local": (local, bump),
    "list_subclass": (Log, grown),
    "frozen": (lambda: Frozen([]), lambda frozen: grown(frozen.seen)),
    "array": (lambda: array.array("i"), grown),
    "bytes": (bytearray, grown),
    "counter": (collections.Counter, lambda counts: counts.update("a") or counts["a"]),
    "queue": (queue.Queue, lambda line: line.put(1) or line.qsize()),
    "stream": (lambda: io.StringIO("abc"), lambda stream: stream.read(1)),
    "random": (lambda: random.Random(0), lambda source: source.random()),
    "numpy": (lambda: np.zeros(1), lambda values: float(np.add(values, 1, out=values)[0])),
    "torch_generator": (torch.Generator, lambda source: float(torch.rand((), generator=source))),
    "wrapper": (lambda: Wrapped(torch.zeros(())), lambda tensor: float(tensor.add_(1).inner)),
    "outside_module": (lambda: [nn.BatchNorm1d(1)], lambda held: int(held[0].num_batches_tracked.add_(1))),
}


@pytest.mark.parametrize("name", STATES)
def test_each_copy_starts_from_the_originals_state_and_leaves_it_alone(name):
    make, use = STATES[name]
    model, reference = nn.Identity(), make()
    model.state = make()
    want, before = [use(reference), use(reference)], fingerprint(model)
    for twin in (isolated(model), isolated(model)):
        assert [use(twin.state), use(twin.state)] == want
    assert before.difference(fingerprint(model)) is None
    assert use(model.state) == want[0]


def test_a_started_generator_and_open_files_are_not_used_up(tmp_path):
    (tmp_path / "in.txt").write_text("first\nsecond\n")
    with open(tmp_path / "in.txt") as source, open(tmp_path / "out.txt", "w") as sink:
        model = nn.Identity()
        model.steps, model.source, model.sink = numbers(1), source, sink
        next(model.steps), source.readline()
        twin = isolated(model)
        with twin.source:
            assert twin.source.readline() == "second\n" and isinstance(next(twin.steps), int)
        twin.sink.write("from a copy")
        assert (next(model.steps), source.readline()) == (2, "second\n")
    assert (tmp_path / "out.txt").read_text() == ""


def test_an_iterator_that_cannot_be_copied_is_withheld(tmp_path):
    (tmp_path / "file").touch()
    model = nn.Identity()
    with os.scandir(tmp_path) as model.entries:
        with pytest.raises(CannotCopy, match="ScandirIterator"):
            next(isolated(model).entries)
        assert next(model.entries).name == "file"


def test_what_belongs_to_the_program_is_shared():
    model = nn.Identity()
    service = types.SimpleNamespace(worker=threading.Thread(), requests=queue.Queue())
    model.things = [threading.Lock(), threading.Event(), service, Slotted, np, nn.functional.max_pool2d, torch.float16]
    assert all(a is b for a, b in zip(isolated(model).things, model.things, strict=True))


def test_references_to_the_model_lead_to_the_copy():
    model = Net()
    layers = [model.stem]
    model.routes = [lambda: layers[0], weakref.ref(model.stem), functools.partial(getattr, model, "stem")]
    model.proxy, model.names = weakref.proxy(model), {model.stem: "stem"}
    twin = isolated(model)
    assert all(route() is twin.stem for route in twin.routes) and twin.stem is not model.stem
    assert twin.proxy.stem is twin.stem and twin.names[twin.stem] == "stem"


def test_a_tensor_keeps_its_class_strides_and_attributes():
    class Tagged(nn.Parameter):
        pass

    tensor = Tagged(torch.randn(3, 4).t()[::2])
    tensor.tags = ["a"]
    clone = clone_tensor(tensor)
    assert (type(clone), clone.stride(), clone.tags, clone.requires_grad) == (Tagged, tensor.stride(), ["a"], True)
    assert torch.equal(clone, tensor) and clone.tags is not tensor.tags and clone.data_ptr() != tensor.data_ptr()


is_lazy_clone = torch._C._is_cow_tensor


def wide():
    return nn.Sequential(conv(32, 32), nn.ReLU(), conv(32, 32)).eval()


def test_lent_weights_are_shared_until_written_and_come_back_as_they_were():
    model = wide()
    weight, before = model[0].weight, fingerprint(model)
    address = weight.data_ptr()
    with lending():
        reader, writer = isolated(model), isolated(model)
        reader(image(channels=32)).sum().backward()
        writer[0].weight.data.neg_()
        assert is_lazy_clone(reader[0].weight) and not is_lazy_clone(writer[0].weight)
        assert not is_lazy_clone(weight)
    assert not is_lazy_clone(weight) and weight.data_ptr() == address
    assert before.difference(fingerprint(model)) is None
    weight.data.neg_()
    assert torch.equal(reader[0].weight, -weight) and torch.equal(writer[0].weight, weight)


def test_copies_share_the_weights_as_they_were_at_the_first():
    model = wide()
    view = model[0].weight.detach().numpy()
    with lending():
        twins = [isolated(model) for _ in range(2)]
        assert not is_lazy_clone(model[0].weight) and all(is_lazy_clone(twin[0].weight) for twin in twins)
        view[:] = 0
        assert twins[0][0].weight.any() and torch.equal(isolated(model)[0].weight, twins[0][0].weight)
    assert not isolated(model)[0].weight.any()


def test_a_loan_hides_no_write_from_a_cache_and_survives_its_end():
    model, x = wide(), image(channels=32)
    fast = forced(model, x)
    assert_same(fast, model, x)
    model[0].weight.data.neg_()
    address = model[0].weight.data_ptr()
    with lending():
        twin = isolated(model)
        assert_same(fast, twin, x)
        assert_fast(fast)
        del fast
        gc.collect()
    assert model[0].weight.data_ptr() == address


CHANGES = {
    "tensor 'stem.0.weight' changed": lambda model: model.stem[0].weight.data.neg_(),
    "tensor 'stem.1.running_var' changed": lambda model: setattr(model.stem[1], "running_var", torch.ones(16)),
    "'head.bias.grad' changed": lambda model: model.head.bias.sum().backward(),
    "attribute 'body.training' changed": lambda model: model.body.eval(),
    "attribute 'extra' was added": lambda model: setattr(model, "extra", 1),
    "'state.seen[0]' was added": lambda model: model.state.seen.append(1),
    "'steps' changed": lambda model: next(model.steps),
    "'source' changed": lambda model: model.source.random(),
    "_forward_hooks": lambda model: model.head.register_forward_hook(print),
}


@pytest.mark.parametrize("message", CHANGES)
def test_a_fingerprint_names_what_changed(message):
    model = Net()
    model.state, model.steps, model.source, model.missing = Frozen([]), numbers(0), random.Random(0), float("nan")
    before = fingerprint(model)
    assert before.difference(fingerprint(model)) is None
    CHANGES[message](model)
    assert message in before.difference(fingerprint(model))
