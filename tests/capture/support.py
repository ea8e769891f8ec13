"""Capture a model and run its graphs as written, which tests every guard and skips the cost of planning."""

import sys
import textwrap
import types

import torch
import torch.nn.functional as F
from torch import nn

import autolayout
from autolayout.capture.recording import record
from autolayout.rewrite.variant import Variant
from autolayout.sandbox.generators import random_state
from autolayout.sandbox.subject import Workload
from tests.support import with_variants

PRELUDE = """
import collections, contextvars, dataclasses, enum, functools, itertools, logging, math, operator, os, queue, random
import sys, threading, time, types, warnings, weakref
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

class Box:
    def __init__(self, **values):
        vars(self).update(values)

class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Conv2d(2, 2, 1), nn.Conv2d(2, 2, 1)

    def forward(self, x):
        return self.b(self.middle(self.a(x)))
"""


def sample(batch=2, size=4):
    return torch.randn(batch, 2, size, size)


def script(monkeypatch, source):
    """Run source as the importable module ``script``, and return its globals."""
    module = types.ModuleType("script")
    monkeypatch.setitem(sys.modules, "script", module)
    exec(compile(PRELUDE + textwrap.dedent(source), "script.py", "exec"), vars(module))
    return vars(module)


def captured(model, *args, **kwargs):
    """Return a stand-in that runs the captured graphs, and the Capture."""
    device = torch.device("cpu")
    workload = Workload(model, (args, kwargs), device, None, "training" if model.training else "inference")
    watched, _ = workload.watch()
    capture = watched.capture
    if watched.calls:
        capture = capture.with_traced(record(workload.copy, watched.calls, device, {}, lambda: random_state(device)))
    assert capture.failure is None
    variants = [Variant(unit.program, {}, ()) for unit in capture.units]
    variants += [Variant(part, {}, (), is_part=True) for unit in capture.units for part, _ in unit.parts]
    return with_variants(model, variants, warn=False), capture


def around(model, x, middle):
    """Compute without the model what a Base gives, when its middle does this."""
    return F.conv2d(middle(F.conv2d(x, model.a.weight, model.a.bias)), model.b.weight, model.b.bias)


def assert_one_graph(fast, capture):
    assert capture.untraced == [], capture.untraced
    assert [unit.program.module for unit in capture.units] == [""]
    assert autolayout.fallbacks(fast) == {}, autolayout.fallbacks(fast)


def assert_children_have_graphs(capture):
    assert capture.untraced[0].module == ""
    assert capture.convolutions_in_graph == capture.convolutions > 0


class Middle(nn.Module):
    """A function or a module between two tiny convolutions."""

    def __init__(self, middle):
        super().__init__()
        self.a, self.middle, self.b = nn.Conv2d(2, 2, 1), middle, nn.Conv2d(2, 2, 1)

    def forward(self, x, *args, **kwargs):
        return self.b(self.middle(self.a(x), *args, **kwargs))
