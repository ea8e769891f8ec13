"""What bytecode.py reads from small functions is the same under every supported Python."""

import dis
import sys
import threading

import pytest
import torch
from torch import nn

import autolayout
from autolayout.capture.python import bytecode
from autolayout.capture.python.hooks import Hooks
from autolayout.guards import sources
from autolayout.guards.sources import ATTRIBUTE, CELL, CODE, FEATURE, GLOBAL, IMPORT, ITEM, Read
from tests.capture.support import Middle, assert_one_graph, captured, sample
from tests.support import forced


def code_of(body):
    scope = {}
    lines = "".join(f"  {line}\n" for line in body.splitlines())
    exec(f"def outer(cell):\n def f(self, a, b):\n{lines} return f", scope)
    return scope["outer"](None).__code__


def loads_of(body):
    return list(bytecode.loads(code_of(body)).values())


def reads_of(body):
    return {read for load in loads_of(body) for read in load.reads}


def test_every_opcode_of_this_python_is_classified():
    assert bytecode.unclassified_opcodes() == set()
    assert bytecode.why_unsupported() is None


def test_no_opcode_that_names_an_attribute_a_global_or_a_cell_counts_as_harmless():
    naming = {dis.opname[number] for number in (*dis.hasname, *dis.hasfree)}
    assert naming & bytecode._HARMLESS <= {"LOAD_CLOSURE", "MAKE_CELL"}  # which only pass a cell on


@pytest.mark.parametrize(
    ("body", "name"),
    [
        ("return self.gain", "gain"),
        ("return self.scale(a)", "scale"),
        ("return super(b, self).gain", "gain"),
        ("self.gain = a", "gain"),
        ("del self.gain", "gain"),
        ("return self.__dict__['gain']", "gain"),
        ("return self.__dict__.get('gain', a)", "gain"),
        ("return 'gain' in self.__dict__", "gain"),
        ("return self.__getattribute__('gain')", "gain"),
    ],
)
def test_attributes(body, name):
    assert Read(ATTRIBUTE, name) in reads_of(body)
    assert bytecode.EVERYTHING not in reads_of(body) and not any(load.whole_variable for load in loads_of(body))


@pytest.mark.parametrize(
    ("body", "source"),
    [
        ("return G", ((GLOBAL, "G"),)),
        ("return G.sizes['neck'][1]", ((GLOBAL, "G"), (ATTRIBUTE, "sizes"), (ITEM, "neck"), (ITEM, 1))),
        ("return G[a].size", ((GLOBAL, "G"),)),
        ("return G.get(a)", ((GLOBAL, "G"), (ATTRIBUTE, "get"))),
        ("return cell.gain", ((CELL, "cell"), (ATTRIBUTE, "gain"))),
        ("import os.path", ((IMPORT, "os.path"),)),
        ("from ..tools import gain", ((IMPORT, "..tools"), (ATTRIBUTE, "gain"))),
    ],
)
def test_sources(body, source):
    assert source in {read.source for read in reads_of(body) if read.kind == CODE}


@pytest.mark.parametrize("body", ["self.v = a", "a[0] = b", "a[:b] = b", "del a[0]", "global G\nG = a", "a[b] += 1"])
def test_a_store_outside_the_frame_is_a_write(body):
    assert any(load.writes for load in loads_of(body))


def test_a_store_to_a_local_variable_is_no_write():
    assert loads_of("a, b = b, a + 1\nc = a\ndel b\nreturn c") == []


@pytest.mark.parametrize("body", ["return self.__dict__[a]", "return a in self.__dict__"])
def test_a_key_in_a_variable_is_named(body):
    assert any("a" in load.key_variables for load in loads_of(body))


@pytest.mark.parametrize(
    "body", ["return self.__dict__[a + b]", "return G(self.__dict__, a[b])", "c = a.v; return self.__dict__"]
)
def test_any_other_use_of_a_dict_reads_all_of_it(body):
    assert any(load.whole_variable == "self" for load in loads_of(body))


@pytest.mark.parametrize(
    ("body", "features"),
    [
        ("return a is b", {sources.COMPARES_IDENTITY}),
        ("return a is None, a == 1", set()),
        ("return all(item for item in a)", set()),
        ("return a == b", {sources.COMPARES_OBJECTS}),
        ("return f'{a}'", {sources.MAKES_TEXT}),
        ("return f'{a!r:>4}'", {sources.MAKES_TEXT}),
        ("return '%s' % a", {sources.MAKES_TEXT}),
    ],
)
def test_features(body, features):
    assert {read.key for read in reads_of(body) if read.kind == FEATURE} == features


@pytest.mark.parametrize(
    ("body", "called"),
    [("return int(a.size + b)", True), ("return isinstance(a, int)", False), ("return int.from_bytes(a)", False)],
)
def test_a_global_that_is_called_is_told_from_one_that_is_a_value(body, called):
    assert {load.called for load in loads_of(body) if load.global_name == "int"} == {called}


@pytest.mark.parametrize(
    ("body", "caught"),
    [
        ("try: a.inside\nexcept ValueError: pass", True),
        ("try: a.inside\nexcept: pass", True),
        ("try: a.inside\nexcept (ValueError, b.Error) as error: pass", True),
        ("try: a.inside\nexcept b.errors(): pass", True),
        ("try:\n with b: a.inside\nexcept ValueError: pass", True),
        ("try: a.inside\nfinally: b.close()", False),
        ("with b: a.inside", False),
        ("try: b()\nexcept ValueError: pass\na.inside", False),
    ],
)
def test_an_except_clause_is_told_from_other_handlers(body, caught):
    code = code_of(body)
    offsets = [step.offset for step in dis.get_instructions(code) if step.argval == "inside"]
    assert {offset in bytecode.caught_offsets(code) for offset in offsets} == {caught}


@torch.no_grad()
def test_a_newer_python_leaves_the_model_uncaptured_and_says_so(monkeypatch):
    monkeypatch.setattr(bytecode, "NEWEST_PYTHON", (3, 9))
    model, x = Middle(nn.ReLU()).eval(), sample()
    fast = forced(model, x)
    (entry,) = autolayout.report_of(fast).structure["untraced"]
    assert f"up to 3.9, and this is cpython 3.{sys.version_info.minor}" in entry["reason"]
    assert torch.equal(fast(x), model(x))


@torch.no_grad()
def test_a_function_that_runs_again_inside_a_torch_function_is_still_followed():
    model, x = Middle(nn.MaxPool2d(2)).eval(), sample()  # the wrapper of F.max_pool2d does
    fast, capture = captured(model, x)
    torch.testing.assert_close(fast(x), model(x))
    assert_one_graph(fast, capture)


def test_another_thread_that_runs_the_same_code_takes_no_instruction_away():
    def function(interrupt):
        if interrupt:
            thread = threading.Thread(target=function, args=(False,))
            thread.start()
            thread.join()
        return function.__name__

    def follower(frame, event, arg):
        seen.add(frame.f_lasti if event == "opcode" else None)
        return follower

    def trace(frame, event, arg):
        if frame.f_code is function.__code__:
            hooks.follow(frame, follower)
            return follower

    hooks, seen = Hooks(), set()
    with hooks.installed(trace, lambda *_: None):
        function(True)
    assert seen & {step.offset for step in dis.get_instructions(function) if step.argval == "__name__"}
