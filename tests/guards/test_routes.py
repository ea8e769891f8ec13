"""Build a forward from a random route to its state, then change that state or have forward write to it."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.capture.support import around, assert_children_have_graphs, assert_one_graph, captured, sample, script

HELPERS = """
class Slotted:
    __slots__ = ("v",)

class Computed(Box):
    v = property(lambda self: self.hidden)

class Dynamic:
    def __getattr__(self, name):
        if name != "v":
            raise AttributeError(name)
        return self.table["k"]

class Settings(dict):
    pass

class Listed(list):
    pass

ALIVE = []

def holding(owner, value, name="v"):
    setattr(owner, name, value)
    ALIVE.append(owner)
    return owner

def closure(value):
    return lambda: value

def variable(value):
    made = contextvars.ContextVar("made")
    made.set(value)
    return made

"""
# How to wrap a value ``{v}``, how to read it from the wrapper ``{o}``, and how to put another in its place.
HOLDERS = [
    ("Box(v={v})", "{o}.v", "{o}.v = {v}"),
    ("Box(v={v})", "getattr({o}, 'v'.lower())", "{o}.v = {v}"),
    ("Box(v={v})", "vars({o})['v']", "{o}.v = {v}"),
    ("types.SimpleNamespace(v={v})", "{o}.v", "{o}.v = {v}"),
    ("holding(Slotted(), {v})", "{o}.v", "{o}.v = {v}"),
    ("Computed(hidden={v})", "{o}.v", "{o}.hidden = {v}"),
    ("holding(Dynamic(), {{'k': {v}}}, 'table')", "{o}.v", "{o}.table['k'] = {v}"),
    ("holding(Settings(), {v})", "{o}.v", "{o}.v = {v}"),
    ("Settings(k={v})", "{o}['k']", "{o}['k'] = {v}"),
    ("holding(types.ModuleType('made'), {v})", "{o}.v", "{o}.v = {v}"),
    ("holding(threading.local(), {v})", "{o}.v", "{o}.v = {v}"),
    ("holding(lambda: 0, {v})", "{o}.v", "{o}.v = {v}"),
    ("type('Made', (), {{'v': [{v}]}})", "{o}.v[0]", "{o}.v = [{v}]"),
    ("type('Made', (type('Above', (), {{'v': [{v}]}}),), {{}})()", "{o}.v[0]", "type({o}).__base__.v = [{v}]"),
    ("weakref.ref(holding(Box(), {v}))", "{o}().v", "{o}().v = {v}"),
    ("{{'k': {v}}}", "{o}['k']", "{o}['k'] = {v}"),
    ("{{(1, 2): {v}}}", "{o}.get((1, 2))", "{o}[1, 2] = {v}"),
    ("[0, {v}]", "{o}[-1]", "{o}.append({v})"),
    ("Listed([{v}])", "{o}[0]", "{o}[0] = {v}"),
    ("([{v}],)", "{o}[0][0]", "{o}[0][0] = {v}"),
    ("collections.deque([{v}])", "{o}[0]", "{o}.appendleft({v})"),
    ("collections.ChainMap({{}}, {{'k': {v}}})", "{o}['k']", "{o}['k'] = {v}"),
    ("collections.UserDict(k={v})", "{o}['k']", "{o}['k'] = {v}"),
    ("closure({v})", "{o}()", "{o}.__closure__[0].cell_contents = {v}"),
    ("(lambda v={v}: v)", "{o}()", "{o}.__defaults__ = ({v},)"),
    ("functools.partial(lambda v: v, v={v})", "{o}()", "{o}.keywords['v'] = {v}"),
    ("[{v}].__getitem__", "{o}(0)", "{o}.__self__[0] = {v}"),
    ("variable({v})", "{o}.get()", "{o}.set({v})"),
]
# Where the outermost wrapper is kept, and how forward finds it.
ROOTS = [
    ("self.root = {v}", "self.root"),
    ("self.b.root = {v}", "self.b.root"),
    ("Base.root = [{v}]", "self.root[0]"),
    ("ROOT = {v}", "ROOT"),
    ("ROOT = {v}\ndef imported():\n from script import ROOT\n return ROOT", "imported()"),
    ("def helper(*, root={v}): return root", "helper()"),
]
routes = given(st.sampled_from(ROOTS), st.lists(st.sampled_from(HOLDERS), min_size=1, max_size=7), st.data())
seeded = settings(max_examples=40, derandomize=True, deadline=None, database=None)


def wrapped(holders, value):
    for wrap, _, _ in reversed(holders):
        value = wrap.format(v=value)
    return value


def read(holders, start):
    for _, step, _ in holders:
        start = step.format(o=start)
    return start


def build(monkeypatch, root, holders, body, value):
    model = f"class Model(Base):\n def middle(self, h):\n  {body}\nself = Model().eval()\n"
    scope = script(monkeypatch, HELPERS + model + root[0].format(v=wrapped(holders, value)))
    scope["self"], capture = captured(scope["self"], sample())
    return scope, scope["self"], capture


@seeded
@routes
@torch.no_grad()
def test_a_change_anywhere_on_the_route_takes_effect(root, holders, data):
    with pytest.MonkeyPatch.context() as monkeypatch:
        scope, fast, capture = build(monkeypatch, root, holders, f"return h * {read(holders, root[1])}", "2")
        x, level = sample(), data.draw(st.integers(0, len(holders) - 1))
        torch.testing.assert_close(fast(x), around(fast, x, lambda h: h * 2))
        assert_one_graph(fast, capture)
        owner, value = read(holders[:level], root[1]), wrapped(holders[level + 1 :], "5")
        exec(holders[level][2].format(o=owner, v=value), scope)
        torch.testing.assert_close(fast(x), around(fast, x, lambda h: h * 5))


@seeded
@routes
@torch.no_grad()
def test_a_write_at_the_end_of_the_route_happens_on_each_call(root, holders, data):
    place = read(holders, root[1])
    written = data.draw(st.sampled_from(["h", "h.shape[0]", f"{place} + 1"]))
    write = holders[-1][2].format(o=read(holders[:-1], root[1]), v=written)
    with pytest.MonkeyPatch.context() as monkeypatch:
        scope, fast, capture = build(monkeypatch, root, holders, f"{write}; return h", "2")
        assert_children_have_graphs(capture)
        for batch in (3, 4):
            before = eval(place, scope)
            fast(sample(batch))
            after = eval(place, scope)
            if written == "h":
                assert len(after) == batch
            else:
                assert after == (batch if written == "h.shape[0]" else before + 1)
