import sys
from collections import OrderedDict

import pytest
import torch
from torch import nn

import autolayout
from autolayout.guards import fast_check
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
    read = fast_check.stamp_reader(tables)
    before = read()
    assert read() == before
    WRITES[write](tables[37])
    assert read() != before


@needs_versions
def test_an_attribute_store_changes_the_stamp_also_after_python_has_specialized_it():
    holder = Holder()
    for gain in range(1000):
        Holder().set(gain)
    read = fast_check.stamp_reader([vars(holder)])
    for gain in range(2, 1000):
        before = read()
        holder.set(gain)
        assert read() != before


@needs_versions
def test_a_new_class_changes_the_stamp():
    holder = Holder()
    read = fast_check.stamp_reader([], [holder])
    before = read()
    holder.__class__ = Other
    assert read() != before


@needs_versions
@pytest.mark.parametrize("supported", [True, False])
@torch.no_grad()
def test_guards_see_a_change_with_and_without_stamps(monkeypatch, supported):
    monkeypatch.setattr(fast_check, "is_supported", lambda: supported)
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
