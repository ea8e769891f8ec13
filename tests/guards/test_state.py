"""Whatever forward read, by any route, takes effect on the next call."""

import contextlib
import contextvars
import copy
import dataclasses
import pickle
import threading
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autolayout
from tests.capture.support import (
    Middle,
    around,
    assert_children_have_graphs,
    assert_one_graph,
    captured,
    sample,
    script,
)
from tests.support import Between, assert_fast, assert_same, forced, image, optimized_pair
from tests.support import Net as Real

# Each is a setup, an expression that gives 1 inside the model, and a statement that makes it give 3.
WATCHED = {
    "class": ("Model.gain = 1", "self.gain", "Model.gain = 3"),
    "class of the result": ("Model.gain = 1", "self.gain", "type(self).gain = 3"),
    "base class": ("Base.gain = 1", "self.gain", "Base.gain = 3"),
    "shadowed later": ("Base.gain = 1", "self.gain", "Model.gain = 3"),
    "through type": ("Base.gain = 1", "type(self).gain", "Base.gain = 3"),
    "through super": ("Base.gain = 1", "super().gain", "Base.gain = 3"),
    "metaclass": ("class Meta(type): gain = 1\nclass C(metaclass=Meta): pass", "C.gain", "Meta.gain = 3"),
    "class swapped": ("class A: gain = 1\nclass B: gain = 3\nself.c = A()", "self.c.gain", "self.c.__class__ = B"),
    "bases swapped": (
        "class A(Box): gain = 1\nclass B(Box): gain = 3\nclass C(A): pass",
        "C.gain",
        "C.__bases__ = (B,)",
    ),
    "dict replaced": ("c = Box(gain=1)", "c.gain", "c.__dict__ = {'gain': 3}"),
    "missing attribute": ("", "getattr(self, 'gain', 1)", "self.gain = 3"),
    "deleted attribute": ("self.off = 1", "1 if hasattr(self, 'off') else 3", "del self.off"),
    "computed name": ("self.gain2 = 1", "getattr(self, 'gain' + str(2))", "self.gain2 = 3"),
    "reduce getattr": ("self.c = Box(d=1)", "functools.reduce(getattr, 'c.d'.split('.'), self)", "self.c.d = 3"),
    "getattr by another name": ("import builtins; c = Box(d=1)", "builtins.getattr(c, 'd')", "c.d = 3"),
    "attrgetter": ("c = Box(d=1)", "operator.attrgetter('d')(c)", "c.d = 3"),
    "vars": ("c = Box(d=1)", "sum(vars(c).values())", "c.e = 2"),
    "__dict__": ("self.c = Box(d=1)", "sum(self.c.__dict__.values())", "self.c.e = 2"),
    "__dict__ by key": ("self.d = 1", "self.__dict__['d']", "self.d = 3"),
    "copied": ("import copy; c = Box(d=1)", "copy.copy(c).d", "c.d = 3"),
    "asdict": (
        "@dataclasses.dataclass\nclass C: d: int = 1\nc = C()",
        "sum(dataclasses.asdict(c).values())",
        "c.d = 3",
    ),
    "property": ("G = 1\nModel.gain = property(lambda self: G)", "self.gain", "G = 3"),
    "__getattr__": (
        "T = {'gain': 1}\nclass C:\n def __getattr__(s, n): return T[n]\nc = C()",
        "c.gain",
        "T['gain'] = 3",
    ),
    "__getattribute__": (
        "class C:\n def __getattribute__(s, n):\n  n = {'gain': 'real'}.get(n, n)\n"
        "  return object.__getattribute__(s, n)\nc = C(); c.real = 1",
        "c.gain",
        "c.real = 3",
    ),
    "module __getattr__": ("G = 1; m = types.ModuleType('m'); m.__getattr__ = lambda n: G", "m.gain", "G = 3"),
    "operator": ("class C:\n def __len__(s): return 1\nc = C()", "len(c)", "C.__len__ = lambda s: 3"),
    "operator added": ("c = Box()", "1 if c else 3", "Box.__bool__ = lambda s: False"),
    "import": ("G = 1\ndef f():\n import script\n return script.G", "f()", "G = 3"),
    "from import": ("G = 1\ndef f():\n from script import G\n return G", "f()", "G = 3"),
    "sys.modules": ("G = 1", "sys.modules['script'].G", "G = 3"),
    "builtin shadowed": ("", "abs(-1)", "abs = lambda v: 3"),
    "function replaced": ("f = lambda: 1", "f()", "f = lambda: 3"),
    "code": ("f = lambda: 1", "f()", "f.__code__ = (lambda: 3).__code__"),
    "default": ("f = lambda g=1: g", "f()", "f.__defaults__ = (3,)"),
    "keyword default": ("f = lambda *, g=1: g", "f()", "f.__kwdefaults__['g'] = 3"),
    "same code, other globals": (
        "f = eval('lambda: G', {'G': 1})",
        "f()",
        "f = types.FunctionType(f.__code__, {'G': 3})",
    ),
    "comprehension": ("G = 1", "[G for _ in range(1)][0]", "G = 3"),
    "generator": ("G = 1\ndef f(): yield G", "next(f())", "G = 3"),
    "constructor": ("G = 1\nclass C:\n def __init__(s): s.g = G", "C().g", "G = 3"),
    "identity": ("A, B = Box(), Box(); c = A", "1 if c is A else 3", "c = B"),
    "which function": ("self.act = F.relu", "1 if self.act == F.relu else 3", "self.act = F.silu"),
    "through tree_map": (
        "from torch.utils._pytree import tree_map; self.act = F.relu",
        "tree_map(self.act, torch.ones(()))",
        "self.act = functools.partial(F.threshold, threshold=2, value=3)",
    ),
    "isinstance": ("class A: pass\nc = A()", "1 if isinstance(c, A) else 3", "class A: pass"),
    "enum": ("E = enum.Enum('E', {'a': 1, 'b': 3}); self.e = E.a", "self.e.value", "self.e = E.b"),
    "set": ("S = {'a'}", "3 if 'b' in S else 1", "S.add('b')"),
    "key added": ("D = {}", "D.get('gain', 1)", "D['gain'] = 3"),
    "key that is no name": ("D = {}", "D.get((1, 2), 1)", "D[1, 2] = 3"),
    "order": ("D = collections.OrderedDict(a=1, b=3)", "next(iter(D.values()))", "D.move_to_end('a')"),
    "array": ("A = np.ones(2)", "float(A[0])", "A[0] = 3"),
    "bytearray": ("A = bytearray([1])", "A[0]", "A[0] = 3"),
    "attribute of a weight": ("", "getattr(self.a.weight, 'gain', 1)", "self.a.weight.gain = 3"),
    "attribute of a child": ("", "3 if self.a.training else 1", "self.a.train()"),
    "environment": ("", "int(os.getenv('AUTOLAYOUT_TEST', 1))", "os.environ['AUTOLAYOUT_TEST'] = '3'"),
    "in environment": ("", "3 if 'AUTOLAYOUT_TEST' in os.environ else 1", "os.environ['AUTOLAYOUT_TEST'] = ''"),
    "context variable": ("V = contextvars.ContextVar('V', default=1)", "V.get()", "V.set(3)"),
    "field of a template": ("c = Box(g=1)", "int('{0.g}'.format(c))", "c.g = 3"),
    "text of a namespace": ("c = types.SimpleNamespace(g=1)", "int(repr(c)[-2])", "c.g = 3"),
    "namespace in an f-string": ("c = types.SimpleNamespace(g=1)", "int(f'{c}'[-2])", "c.g = 3"),
    "equal namespaces": ("c, d = (types.SimpleNamespace(g=1) for _ in 'cd')", "1 if c == d else 3", "c.g = 3"),
    "name of a class": ("class C: pass", "len(C.__name__)", "C.__name__ = 'abc'"),
    "name of a function": ("def f(): pass", "len(f.__name__)", "f.__name__ = 'abc'"),
    "docstring": ("def f(): '1'", "int(f.__doc__)", "f.__doc__ = '3'"),
    "dict of a module replaced": ("self.a.gain = 1", "self.a.gain", "self.a.__dict__ = vars(self.a) | {'gain': 3}"),
    "dict of a dict replaced": ("class C(dict): pass\nc = C(); c.g = 1", "c.g", "c.__dict__ = {'g': 3}"),
    "cache": ("G = 1; f = functools.cache(lambda: G)", "f()", "G = 3; f.cache_clear()"),
    "cache filled again": (
        "G = 1; f = functools.lru_cache(lambda a, b: G); f(0, 0)",
        "f(1, b='b')",
        "G = 3; f.cache_clear(); f(0, 0); f(1, b='b')",
    ),
    "entry pushed out of a cache": ("G = 1; f = functools.lru_cache(1)(lambda a: G)", "f(0)", "G = 3; f(1)"),
    "result in a cache": ("f = functools.lru_cache(lambda: {'gain': 1})", "f()['gain']", "f()['gain'] = 3"),
    "abstract class": (
        "import abc\nclass A(abc.ABC): pass",
        "3 if isinstance(self.a, A) else 1",
        "A.register(nn.Conv2d)",
    ),
    "abstract class, by class": (
        "import abc\nclass A(abc.ABC): pass",
        "3 if issubclass(Box, A) else 1",
        "A.register(Box)",
    ),
    "abstract class, through typing": (
        "import typing; c = Box()",
        "3 if isinstance(c, typing.Sequence) else 1",
        "collections.abc.Sequence.register(Box)",
    ),
    "protocol": (
        "import typing\n@typing.runtime_checkable\nclass P(typing.Protocol): level: int\nc = Box()",
        "3 if isinstance(c, P) else 1",
        "c.level = 0",
    ),
    "pytree": (
        "from torch.utils import _pytree as trees; c = Box()",
        "len(trees.tree_leaves(c))",
        "trees.register_pytree_node(Box, lambda c: ([1, 2, 3], None), lambda *_: Box())",
    ),
    "registry of classes": ("D = {}; self.c = Box()", "D.get(str(type(self.c)), 1)", "D[str(Box)] = 3"),
    "size of a registry": ("D = {0: 0}", "D.get(0) + len(D)", "D[str(queue.Queue)] = D[\"<class 'a.B'>\"] = 0"),
    "log level": (
        "L = logging.getLogger('script.level'); L.setLevel(20)",
        "3 if L.isEnabledFor(10) else 1",
        "L.setLevel(10)",
    ),
    "in a long function": (
        "G = 1\ndef f():\n if not f: " + "; ".join(f"v{n}" for n in range(300)) + "\n return G",
        "f()",
        "G = 3",
    ),
}
# No guard could cover these, so the module stays in Python.
UNWATCHED = {
    "iterator": ("I = itertools.repeat(1)", "next(I)", "I = itertools.repeat(3)"),
    "cache keyed by an object": (
        "self.g = 1; f = functools.cache(lambda m: m.g)",
        "f(self)",
        "self.g = 3; f.cache_clear()",
    ),
    "globals()": ("G = 1", "globals()['G']", "G = 3"),
    "eval": ("G = 1", "eval('G')", "G = 3"),
    "frame": ("G = 1", "sys._getframe().f_globals['G']", "G = 3"),
    "import_module": ("import importlib; G = 1", "importlib.import_module('script').G", "G = 3"),
    "computed sys.modules": ("G = 1", "sys.modules[__name__].G", "G = 3"),
    "proxy": ("c = Box(g=1); p = weakref.proxy(c)", "p.g", "c.g = 3"),
    "partial of getattr": ("c = Box(g=1); f = functools.partial(getattr, c, 'g')", "f()", "c.g = 3"),
    "stored attrgetter": ("c = Box(g=1); f = operator.attrgetter('g')", "f(c)", "c.g = 3"),
    "whole environment": ("", "int(dict(os.environ).get('AUTOLAYOUT_TEST', 1))", "os.environ['AUTOLAYOUT_TEST'] = '3'"),
    "buffer": ("import io; B = io.StringIO('1')", "int(B.getvalue())", "B.write('3')"),
    "ctypes": ("import ctypes; C = ctypes.c_int(1)", "C.value", "C.value = 3"),
    "event": ("E = queue.Queue()", "1 if E.empty() else 3", "E.put(0)"),
    "clock through a partial": ("T = 1e12; f = functools.partial(time.time)", "1 if f() < T else 3", "T = 0"),
    "huge list": ("L = [1] * 5000", "L[-1]", "L[-1] = 3"),
    "global tensor": ("T = torch.ones(())", "T", "T = T * 3"),
    "numpy setting": ("", "3 if np.geterr()['under'] == 'warn' else 1", "np.seterr(under='warn')"),
    "effective log level": ("L = logging.Logger('a', 1)", "L.getEffectiveLevel()", "L.setLevel(3)"),
}


@pytest.mark.parametrize("name", [*WATCHED, *UNWATCHED])
@torch.no_grad()
def test_a_change_takes_effect(name, monkeypatch):
    setup, read, change = (WATCHED | UNWATCHED)[name]
    monkeypatch.setenv("AUTOLAYOUT_TEST", "")
    monkeypatch.delenv("AUTOLAYOUT_TEST")
    monkeypatch.setattr("copy.dispatch_table", {})  # SciPy, once imported, adds a class that cannot be watched
    source = f"class Model(Base):\n def middle(self, h): return h * ({read})\nself = Model().eval()\n{setup}"
    scope, x = script(monkeypatch, source), sample()
    fast, capture = captured(scope["self"], x)
    torch.testing.assert_close(fast(x), around(fast, x, lambda h: h))
    assert_one_graph(fast, capture) if name in WATCHED else assert_children_have_graphs(capture)
    scope["self"] = fast
    with np.errstate():  # which undoes a change to NumPy's settings
        exec(change, scope)
        torch.testing.assert_close(fast(x), around(fast, x, lambda h: h * 3))


@torch.no_grad()
def test_state_that_was_not_read_may_change(monkeypatch):
    source = """
        STATE, step = {"gain": 1, "step": 0}, 0
        class Model(Base):
            def middle(self, h):
                return h * STATE["gain"] * (step if self.training else 1) * (self.training and random.random() or 1)
    """
    scope, x = script(monkeypatch, source), sample()
    fast, capture = captured(scope["Model"]().eval(), x)
    for step in range(3):
        scope["STATE"]["step"] = scope["step"] = fast.step = fast.a.note = scope["Model"].other = step
        fast(x)
    assert_one_graph(fast, capture)


@torch.no_grad()
def test_registries_and_caches_may_gain_what_the_code_did_not_ask_for(monkeypatch):
    source = """
        TABLE, gain = {}, functools.lru_cache(lambda name: 1)
        class Model(Base):
            def middle(self, h):
                return h * TABLE.get(str(type(self)), 1) * gain("a") * (1 + isinstance(h, collections.abc.Mapping))
    """
    scope, x = script(monkeypatch, source), sample()
    fast, capture = captured(scope["Model"]().eval(), x)
    other = type("Other", (), {"__module__": "script"})
    scope["TABLE"][str(other)] = scope["gain"]("b")
    scope["collections"].abc.Mapping.register(other)
    fast(x)
    assert_one_graph(fast, capture)


LOG_CALLS = ["L.debug('ran %s', h.shape)", "L.log(10, 'ran')", "A.debug('ran')", "self.log.debug('ran')"]


@pytest.mark.parametrize("call", LOG_CALLS)
@pytest.mark.parametrize(
    ("silence", "enable"),
    [
        ("P.setLevel(30)", "P.setLevel(10)"),
        ("P.setLevel(30)", "L.setLevel(10)"),
        ("P.setLevel(30)", "L = self.log = A.logger = logging.getLogger('script.p.other'); L.setLevel(10)"),
        ("L.disabled = True", "L.disabled = False"),
        ("logging.disable(10)", "logging.disable(0)"),
    ],
)
@torch.no_grad()
def test_a_message_that_is_not_logged_is_a_guard(call, silence, enable, monkeypatch, caplog):
    source = f"""
        P, L = logging.getLogger("script.p"), logging.getLogger("script.p.l")
        A = logging.LoggerAdapter(L, None)
        P.setLevel(10), L.setLevel(0)
        {silence}
        class Model(Base):
            def middle(self, h):
                {call}
                return h
        self = Model().eval()
        self.log = L
    """
    scope = script(monkeypatch, source)
    try:
        scope["self"], capture = captured(scope["self"], sample())
        scope["self"](sample(3))
        assert_one_graph(scope["self"], capture)
    finally:
        exec(enable, scope)
    scope["self"](sample())
    assert len([record for record in caplog.records if record.name.startswith("script.p")]) == 1


@torch.no_grad()
def test_a_query_that_raises_without_its_device_is_a_guard():
    def middle(h):
        try:
            capturing = torch.cuda.is_current_stream_capturing() or torch.xpu.is_current_stream_capturing()
        except Exception:
            capturing = False
        return h * (3 if capturing else 1)

    model, x = Middle(middle).eval(), sample()
    fast, capture = captured(model, x)
    torch.testing.assert_close(fast(x), model(x))
    assert_one_graph(fast, capture)
    with mock.patch("torch.cuda.graphs._cuda_isCurrentStreamCapturing", lambda: True):
        torch.testing.assert_close(fast(x), around(fast, x, lambda h: h * 3))


@torch.no_grad()
def test_a_fallback_names_the_place_and_both_values_and_ends_with_the_change(monkeypatch):
    source = "class Model(Base):\n def middle(self, h): return h * self.config.sizes['neck'][1]"
    scope, x = script(monkeypatch, source), sample()
    model = scope["Model"]().eval()
    model.config = scope["Box"](sizes={"neck": [0, 1.5]})
    fast, _ = captured(model, x)
    for value in (2.5, 1.5, 1.5):
        fast.config.sizes["neck"][1] = value
        fast(x)
    reason = "self.config.sizes['neck'][1] changed since it was optimized, from 1.5 to 2.5"
    assert autolayout.fallbacks(fast) == {reason: 1}


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@torch.no_grad()
def test_a_copy_keeps_its_fast_path_and_its_guards(duplicate, monkeypatch):
    source = """
        SHARED = {"gain": [1]}
        class Model(Base):
            def middle(self, h):
                return h * self.config["gain"][0] * SHARED["gain"][0]
        model = Model().eval()
        model.config = SHARED
    """
    scope, x = script(monkeypatch, source), sample()
    fast, capture = captured(scope["model"], x)
    twin = duplicate(fast)
    twin(x)
    assert_one_graph(twin, capture)
    twin.config["gain"][0], scope["SHARED"]["gain"][0] = 2, 3
    torch.testing.assert_close(twin(x), around(twin, x, lambda h: h * 6))


PATCHES = {
    "function": (F, "silu", lambda x, inplace=False: x),
    "compiled function": (F, "conv2d", lambda x, *rest: x),
    "under a function": (torch, "batch_norm", lambda x, *rest: x),
    "tensor method": (torch.Tensor, "tanh", lambda x: x),
    "tensor operator": (torch.Tensor, "__mul__", lambda x, y: x),
    "forward": (nn.SiLU, "forward", lambda self, x: x),
    "call": (nn.SiLU, "__call__", lambda self, x: x),
    "call of all modules": (nn.Module, "_call_impl", lambda self, x: self.forward(x) + 1),
    "iteration": (nn.Sequential, "__iter__", lambda self: iter([])),
}


@pytest.mark.parametrize("name", PATCHES)
@torch.no_grad()
def test_a_patch_of_torch_takes_effect(name):
    class Tail(nn.Module):
        def forward(self, h):
            return h.tanh() * 2

    model, x = Middle(nn.Sequential(nn.BatchNorm2d(2, eps=1), nn.SiLU(), Tail())).eval(), sample()
    fast, capture = captured(model, x)
    before = fast(x)
    assert_one_graph(fast, capture)
    with mock.patch.object(*PATCHES[name]):
        torch.testing.assert_close(fast(x), model(x))
        assert not torch.allclose(fast(x), before)
        assert autolayout.fallbacks(fast)


@contextlib.contextmanager
def process_group():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        torch.distributed.destroy_process_group()


@contextlib.contextmanager
def cuda_autocast():
    torch.set_autocast_enabled("cuda", True)
    try:
        yield
    finally:
        torch.set_autocast_enabled("cuda", False)


FLAGS = {
    "inference mode": (torch.is_inference_mode_enabled, torch.inference_mode),
    "backend": (lambda: torch.backends.mkldnn.enabled, lambda: torch.backends.mkldnn.flags(False, allow_tf32=None)),
    "cudnn": (lambda: torch.backends.cudnn.benchmark, lambda: torch.backends.cudnn.flags(benchmark=True)),
    "autocast elsewhere": (lambda: torch.is_autocast_enabled("cuda"), cuda_autocast),
    "anomaly": (torch.is_anomaly_enabled, lambda: torch.autograd.set_detect_anomaly(True)),
    "distributed": (
        lambda: torch.distributed.is_initialized(),
        process_group,
    ),
}


@pytest.mark.parametrize("name", FLAGS)
@torch.no_grad()
def test_a_flag_is_read_again(name):
    read, switched = FLAGS[name]
    model, x = Middle(lambda h: h * (3 if read() else 2)).eval(), sample()
    fast, capture = captured(model, x)
    before = fast(x)
    assert_one_graph(fast, capture)
    with switched():
        torch.testing.assert_close(fast(x), model(x))
        assert not torch.allclose(fast(x), before)


@torch.no_grad()
def test_each_thread_and_context_is_judged_by_its_own_values():
    local, variable, x, results = threading.local(), contextvars.ContextVar("gain", default=1), sample(), {}
    fast, _ = captured(Middle(lambda h: h * getattr(local, "gain", 1) * variable.get()).eval(), x)

    @torch.no_grad()
    def serve(gain, other):
        if gain > 1:
            local.gain = gain
        if other > 1:
            variable.set(other)
        results[gain * other] = [fast(x) for _ in range(20)]

    threads = [threading.Thread(target=serve, args=pair) for pair in ((1, 1), (2, 1), (1, 3))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for gain in (1, 2, 3):
        torch.testing.assert_close(results[gain], [around(fast, x, lambda h, gain=gain: h * gain)] * 20)
    assert sum(autolayout.fallbacks(fast).values()) == 40


@torch.no_grad()
def test_a_setting_that_the_caller_switches_for_one_call_is_not_assumed():
    class Scaled(Middle):
        gain = 1

        def forward(self, x):
            return self.b(self.a(x)) * self.gain

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = Scaled(None)
            self.inner.gain = 1

        def forward(self, x):
            self.inner.gain = 3
            y = self.inner(x)
            self.inner.gain = 1
            return y

    model, x = Model().eval(), sample()
    fast, capture = captured(model, x)
    torch.testing.assert_close(fast(x), model(x))
    assert_one_graph(fast, capture)
    torch.testing.assert_close(fast.inner(x), model.inner(x))


@torch.no_grad()
def test_the_class_of_an_argument_is_watched():
    @dataclasses.dataclass
    class Options:
        shift: float = 1.0
        gain = 1

    model, x = Middle(lambda h, options: h * options.gain + options.shift).eval(), sample()
    fast, capture = captured(model, x, Options())
    torch.testing.assert_close(fast(x, Options(2.0)), model(x, Options(2.0)))
    assert_one_graph(fast, capture)
    Options.gain = 3
    torch.testing.assert_close(fast(x, Options()), model(x, Options()))


@torch.no_grad()
def test_state_that_a_custom_function_reads_is_watched():
    settings = {"both": False}

    class Pick(torch.autograd.Function):
        @staticmethod
        def forward(ctx, h):
            return (h * 2, h * 3) if settings["both"] else h * 2

    model, x = Middle(lambda h: y[1] if isinstance(y := Pick.apply(h), tuple) else y).eval(), sample()
    fast, capture = captured(model, x)
    fast(x)
    assert_one_graph(fast, capture)
    settings["both"] = True
    torch.testing.assert_close(fast(x), model(x))


@pytest.mark.filterwarnings("ignore::autolayout.FallbackWarning")
def test_a_patch_reaches_layers_that_kernels_replaced():
    fast, twin = optimized_pair(Real().eval(), image())
    assert_same(fast, twin, image())
    assert_fast(fast)
    with mock.patch.object(torch, "relu", torch.tanh):
        assert_same(fast, twin, image())


@pytest.mark.filterwarnings("ignore::autolayout.FallbackWarning")
def test_a_model_that_asks_about_autocast_gets_a_graph_under_it():
    model = Between(lambda x: -x if torch.is_autocast_enabled("cpu") else x).eval()
    fast = forced(model, image(), autocast=torch.bfloat16)
    with torch.autocast("cpu"):
        assert_same(fast, model, image(), tolerance=0.05)
    assert_fast(fast)
    assert autolayout.report_of(fast).structure["untraced"] == []
    assert_same(fast, model, image())
