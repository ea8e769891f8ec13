"""Run a test in a child process that has the stand-in GPU.

The tests of one file share a child, because starting one imports torch. Files do not, because some replace parts of
Triton for good.
"""

import functools
import importlib
import multiprocessing
import os
import signal
import traceback
from concurrent import futures

import pytest

_TIMEOUT_S = 600
_children = {}


def scenario(test=None, **environment):
    """Decorate a test function: ``@scenario``, or ``@scenario(TRITON_INTERPRET="1")`` for a child with that variable.

    Its parameters must be picklable, so it can be parametrized and take ``tmp_path``, but no other fixture.
    """
    if test is None:
        return functools.partial(scenario, **environment)

    @functools.wraps(test)
    def in_a_child(**arguments):
        key = test.__module__, tuple(sorted(environment.items()))
        for other in [other for other in _children if other[0] != test.__module__]:
            _children.pop(other)[0].shutdown()
        if key not in _children:
            child = futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            _children[key] = child, child.submit(_start, environment).result()
        child, pid = _children[key]
        try:
            failure = child.submit(_run, test.__module__, test.__name__, arguments).result(_TIMEOUT_S)
        except futures.TimeoutError:
            os.kill(pid, signal.SIGTERM)
            del _children[key]
            raise
        except futures.BrokenExecutor:
            del _children[key]
            raise
        if failure is not None:
            verdict, text = failure
            pytest.skip(text) if verdict == "skip" else pytest.fail(text, pytrace=False)

    return in_a_child


def _start(environment):
    os.environ.update(environment)
    # Beside another thread the model draws from private generators, and the stand-in has none for its GPU.
    importlib.import_module("tqdm").tqdm.monitor_interval = 0
    importlib.import_module("torch._dynamo")  # its import looks at the GPUs, and must not meet the stand-in
    importlib.import_module("tests.cuda.standin").install()
    return os.getpid()


def _run(module, name, arguments):
    try:
        test = getattr(importlib.import_module(module), name).__wrapped__
        importlib.import_module("tests.cuda.standin").reset()
        test(**arguments)
    except pytest.skip.Exception as skipped:
        return "skip", str(skipped)
    except (Exception, pytest.fail.Exception):
        return "fail", traceback.format_exc()
    return None
