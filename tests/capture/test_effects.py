"""Whatever forward stored, appended, logged or warned happens on every call, and capture disturbs nothing else."""

import builtins
import pickle
import sys
import threading
from unittest import mock

import pytest
import torch
from torch import nn

import autolayout
from autolayout.capture.python import bytecode, mutation_tracker
from tests.capture.support import Middle, assert_children_have_graphs, assert_one_graph, captured, sample, script
from tests.support import Between, forced, image

# Each is a setup, the effect, a statement that undoes it, and an expression that is true after one call.
EFFECTS = {
    "attribute": ("", "self.kept = h", "self.kept = None", "self.kept is not None"),
    "same constant": ("self.ran = True", "self.ran = True", "self.ran = False", "self.ran"),
    "same shape": ("self.shape = torch.Size([2, 2, 4, 4])", "self.shape = h.shape", "", "self.shape[0] == 3"),
    "setattr": ("", "setattr(self, 'k' + 'ept', h)", "self.kept = None", "self.kept is not None"),
    "__dict__": ("", "self.__dict__['kept'] = h", "self.kept = None", "self.kept is not None"),
    "vars": ("", "vars(self).update(kept=h)", "self.kept = None", "self.kept is not None"),
    "buffer": ("self.register_buffer('k', torch.ones(1))", "self.k = h.sum()", "old = self.k", "self.k is not old"),
    "on a child": ("", "self.a.kept = h", "self.a.kept = None", "self.a.kept is not None"),
    "on a weight": ("", "self.a.weight.kept = h", "self.a.weight.kept = None", "self.a.weight.kept is not None"),
    "class counter": ("Model.n = 0", "Model.n += 1", "Model.n = 0", "Model.n == 1"),
    "global": ("n = 0", "global n; n += 1", "n = 0", "n == 1"),
    "closure": (
        "def make():\n n = 0\n def f():\n  nonlocal n\n  n += 1\n  return n\n return f\nf = make()",
        "f()",
        "old = f()",
        "f() == old + 2",
    ),
    "mutable default": ("def f(v, kept=[]): kept.append(v); return kept", "f(h)", "f(0).clear()", "len(f(0)) == 2"),
    "function attribute": ("def f(): pass", "f.kept = h", "f.kept = None", "f.kept is not None"),
    "bound append": ("L = []; add = L.append", "add(h)", "L.clear()", "len(L) == 1"),
    "partial append": ("L = []; add = functools.partial(list.append, L)", "add(1)", "L.clear()", "L == [1]"),
    "set": ("S = set()", "S.add('ran')", "S.clear()", "S"),
    "full deque": ("D = collections.deque([1], 1)", "D.append(1)", "D.clear()", "D"),
    "defaultdict": ("D = collections.defaultdict(int)", "D['ran']", "D.clear()", "D"),
    "array": ("A = np.zeros(1)", "A[0] += 1", "A[0] = 0", "A[0] == 1"),
    "slots": ("class C: __slots__ = ('v',)\nc = C()", "c.v = h", "c.v = None", "c.v is not None"),
    "thread-local": ("T = threading.local()", "T.v = h", "T.v = None", "T.v is not None"),
    "context variable": ("V = contextvars.ContextVar('V')", "V.set(h)", "V.set(None)", "V.get() is not None"),
    "queue": ("Q = queue.SimpleQueue()", "Q.put(1)", "old = Q.qsize()", "Q.qsize() == old + 1"),
    "counter": ("C = itertools.count()", "next(C)", "old = next(C)", "next(C) == old + 2"),
    "stream": ("import io; S = io.StringIO()", "print(end='x', file=S)", "old = S.tell()", "S.tell() == old + 1"),
    "global tensor": ("T = torch.zeros(())", "T.add_(1)", "T.zero_()", "T == 1"),
    "logging": (
        "L = logging.Logger('a', 40); R = []; H = logging.Handler(); H.emit = R.append; L.addHandler(H)",
        "L.info('ran')",
        "L.setLevel(1); L._cache.clear(); R.clear()",
        "len(R) == 1",
    ),
    "random": ("G = random.Random(0)", "G.random()", "old = G.getstate()", "G.getstate() != old"),
    "numpy random": (
        "G = np.random.default_rng(0)",
        "G.random()",
        "old = str(G.bit_generator.state)",
        "old != str(G.bit_generator.state)",
    ),
    "custom function": (
        "L = []\nclass Fn(torch.autograd.Function):\n @staticmethod\n def forward(ctx, h): L.append(1); return h + 0",
        "Fn.apply(h)",
        "L.clear()",
        "L == [1]",
    ),
    "another thread": (
        "L = []",
        "t = threading.Thread(target=L.append, args=(1,)); t.start(); t.join()",
        "L.clear()",
        "L == [1]",
    ),
}


@pytest.mark.parametrize("name", EFFECTS)
@torch.no_grad()
def test_an_effect_happens_on_each_call(name, monkeypatch):
    setup, effect, reset, happened = EFFECTS[name]
    source = f"class Model(Base):\n def middle(self, h):\n  {effect}\n  return h\nself = Model().eval()\n{setup}"
    scope = script(monkeypatch, source)
    scope["self"], capture = captured(scope["self"], sample())
    assert capture.convolutions_in_graph == 2
    for _ in range(2):
        exec(reset, scope)
        scope["self"](sample(3))
        assert eval(happened, scope)


@torch.no_grad()
def test_the_report_names_the_module_its_line_and_what_it_changes():
    class Keeps(nn.Module):
        def forward(self, h):
            h = h + 1
            self.history.append(h)
            return h + self.history[0]

    model = Between(Keeps()).eval()
    model.middle.history = []
    root, child = autolayout.report_of(forced(model, image())).structure["untraced"]
    assert (root["module"], root["reason"]) == ("", "calls 'middle', which stays in Python")
    assert (child["module"], child["reason"]) == ("middle", "changes self.history")
    assert child["source"]["code"] == "return h + self.history[0]"


@torch.no_grad()
def test_a_hook_runs_once_when_a_later_guard_would_fail():
    calls = []

    class Model(Middle):
        def forward(self, x):
            y = super().forward(x)
            return y if y.shape[0] == 2 else -y

    model = Model(nn.Tanh()).eval()
    model.middle.register_forward_hook(lambda *_: calls.append(1))
    fast, _ = captured(model, sample())
    calls.clear()
    fast(sample(3))
    assert calls == [1]


@torch.no_grad()
def test_writes_that_do_not_outlive_the_call_keep_the_graph():
    def middle(h):
        parts = {"h": [h]}
        parts["h"].append(nn.Tanh()(h))
        return sum(parts["h"])

    model, x = Middle(middle).eval(), sample()
    fast, capture = captured(model, x)
    torch.testing.assert_close(fast(x), model(x))
    assert_one_graph(fast, capture)


@torch.no_grad()
def test_a_tensor_that_survives_is_an_effect_even_if_no_write_was_found():
    kept = []
    with mock.patch.object(mutation_tracker.MutationTracker, "changes_in", return_value=[]):
        _, capture = captured(Middle(lambda h: kept.append(h) or h).eval(), sample())
    assert_children_have_graphs(capture)
    assert "may store a tensor" in capture.untraced[0].reason


@torch.no_grad()
def test_a_container_of_the_model_is_returned_itself():
    class Model(Middle):
        def forward(self, x):
            return super().forward(x), self.names

    model = Model(nn.Tanh()).eval()
    model.names = ["cat"]
    fast, _ = captured(model, sample())
    assert fast(sample())[1] is fast.names


def test_other_threads_and_tools_see_no_change():
    class Shared:  # which copies of the model do not copy
        seen, before, names = [], dict(vars(builtins)), set(globals())

    def look():
        same = vars(builtins) == Shared.before and set(globals()) == Shared.names
        Shared.seen.append(same and pickle.loads(pickle.dumps(len)) is len)

    def middle(h):
        thread = threading.Thread(target=look)
        for _ in range(len(h)):
            thread.start() if thread.ident is None else thread.join()
        return h

    def debugger(*_):
        return None

    previous = sys.gettrace()
    sys.settrace(debugger)
    try:
        captured(Middle(middle).eval(), sample())
        assert sys.gettrace() is debugger
    finally:
        sys.settrace(previous)
    assert Shared.seen == [True] and set(globals()) == Shared.names


def test_a_bug_in_capture_is_neither_hidden_nor_blamed_on_the_model(monkeypatch):
    def middle(h):
        try:
            gain = int("2")
        except Exception:  # must not get to swallow our error
            gain = 1
        return h * gain

    monkeypatch.setattr(bytecode.Load, "key_variables", property(lambda self: None, lambda *_: None))
    model = Between(middle).eval()
    with pytest.raises(TypeError):
        forced(model, image())
    monkeypatch.delenv("AUTOLAYOUT_STRICT")
    with pytest.warns(autolayout.errors.InternalWarning, match="watching the model"):
        fast = forced(model, image())
    (entry,) = autolayout.report_of(fast).structure["untraced"]
    assert "autolayout's own code raised TypeError" in entry["reason"]


def test_a_module_that_is_no_submodule_is_named_as_the_cause():
    held = [nn.Conv2d(2, 2, 1)]
    _, capture = captured(Middle(lambda h: held[0](h)).eval(), sample())
    assert capture.untraced[0].reason == "uses a parameter that belongs to none of its submodules"
    assert (capture.convolutions_in_graph, capture.convolutions) == (2, 3)
