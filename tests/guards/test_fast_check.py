import sys
from collections import OrderedDict

import pytest
import torch
from torch import nn

import autolayout
from autolayout.guards import fast_check, stamps
from tests.support import Between, image

needs_versions = pytest.mark.skipif(sys.version_info >= (3, 13), reason="dicts no longer count their writes")


class Holder:
    def __init__(self):
        self.gain = 1

    def set(self, gain):
        self.gain = gain


class Other(Holder):
    pass


WRITES = {
    "replace": lambda table: table.__setitem__("a", 2),
    "add": lambda table: table.setdefault("b", 1),
    "delete": lambda table: table.pop("a"),
    "clear": lambda table: table.clear(),
    "update": lambda table: table.update(a=3),
    "undone": lambda table: table.update(a=table.pop("a")),
}


@needs_versions
@pytest.mark.parametrize("kind", [dict, OrderedDict])
@pytest.mark.parametrize("write", WRITES)
def test_each_write_changes_the_stamp(kind, write):
    tables = [kind(a=1) for _ in range(100)]
    read = stamps.stamp_reader(tables)
    before = read()
    assert read() == before
    WRITES[write](tables[37])
    assert read() != before


@needs_versions
def test_an_attribute_store_changes_the_stamp_also_after_python_has_specialized_it():
    holder = Holder()
    for gain in range(1000):
        Holder().set(gain)
    read = stamps.stamp_reader([vars(holder)])
    for gain in range(2, 1000):
        before = read()
        holder.set(gain)
        assert read() != before


@needs_versions
def test_a_new_class_changes_the_stamp():
    holder = Holder()
    read = stamps.stamp_reader([], [holder])
    before = read()
    holder.__class__ = Other
    assert read() != before


@needs_versions
@pytest.mark.parametrize("supported", [True, False])
@torch.no_grad()
def test_guards_see_a_change_with_and_without_stamps(monkeypatch, supported):
    monkeypatch.setattr(stamps, "is_supported", lambda: supported)
    model, x = Between(nn.LeakyReLU(0.1)).eval(), image()
    fast = autolayout.optimize(model, x, strategy="channels_last", plan_after=None)
    fast(x), fast(x)
    assert not autolayout.fallbacks(fast)
    for each in (model, fast):
        next(module for module in each.modules() if isinstance(module, nn.LeakyReLU)).negative_slope = 0.9
    with pytest.warns(autolayout.FallbackWarning, match="negative_slope"):
        torch.testing.assert_close(fast(x), model(x))


class Slotted:
    __slots__ = ("gain", "unset")


def test_a_write_to_a_slot_a_cell_or_a_function_is_seen_after_the_check_has_settled():
    holder, gain = Slotted(), 1.5
    holder.gain = 2.5

    def function(x=1):
        return x * gain

    writes = [
        lambda: setattr(holder, "gain", 3.5),
        lambda: delattr(holder, "gain"),
        lambda: setattr(holder, "unset", 1),
        lambda: setattr(function, "__defaults__", (2,)),
        lambda: setattr(function, "__code__", function.__code__.replace(co_name="other")),
        lambda: setattr(function.__closure__[0], "cell_contents", 4.5),
        lambda: delattr(function.__closure__[0], "cell_contents"),
    ]
    for write in writes:
        check = fast_check.FastCheck()
        check.slot(holder, Slotted.gain), check.slot(holder, Slotted.unset)
        check.attribute(function, "__defaults__"), check.attribute(function, "__code__")
        check.attribute(function.__closure__[0], "cell_contents")
        check.close()
        assert check.holds() and check.holds()
        write()
        assert not check.holds() and not check.holds()


TENSOR_CHANGES = {
    "a size": lambda x: x.as_strided_((2, 3, 2, 2, 1), x.stride()),
    "a stride": lambda x: x.as_strided_(x.shape, (24, 8, 4, 1, 1)),
    "the rank": lambda x: x.as_strided_((48,), (1,)),
    "the offset": lambda x: x.as_strided_(x.shape, x.stride(), 1),
    "the storage": lambda x: setattr(x, "data", x.clone()),
    "the dtype": lambda x: setattr(x, "data", x.view(torch.complex32)),
    "the negative bit": lambda x: setattr(x, "data", torch._neg_view(x)),
    "requires_grad": lambda x: x.requires_grad_(not x.requires_grad),
    "swap_tensors": lambda x: torch.utils.swap_tensors(x, x.detach().clone().requires_grad_(x.requires_grad)),
    "a smaller storage": lambda x: x.untyped_storage().resize_(0),
    "a move to shared memory": lambda x: x.share_memory_(),
}


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("change", TENSOR_CHANGES)
@torch.no_grad()
def test_tensors_are_asked_again_after_each_change_and_not_before(change, requires_grad):
    tensors = [torch.empty(0).set_(torch.UntypedStorage(400), 0, (2, 3, 2, 2, 2)) for _ in range(20)]
    asked, x = [], tensors[7].requires_grad_(requires_grad)
    holds = stamps.tensor_check(tensors, [x.untyped_storage()], lambda: asked.append(None) or len(asked) == 1)
    assert holds()
    x.zero_(), x.sum(), x.view(-1)
    assert holds() and len(asked) == 1
    TENSOR_CHANGES[change](x)
    assert not holds() and not holds()


def test_a_tensor_whose_sizes_lie_elsewhere_is_always_asked():
    assert stamps.tensor_check([torch.ones([1] * 6)], (), bool) is bool
