import ast
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import autolayout
from autolayout import devices

PACKAGE = Path(autolayout.__file__).parent
CUDA = devices.of("cuda")


def names_a_type(node):
    if isinstance(node, (ast.Tuple, ast.List, ast.Set)):
        return any(map(names_a_type, node.elts))
    return isinstance(node, ast.Constant) and node.value in devices.TYPES


def device_tests(source):
    """The lines that compare something with a device's type, key a table by one, or ask a tensor for it."""
    lines = []
    for node in ast.walk(ast.parse(source)):
        compared = []
        if isinstance(node, ast.Compare):
            compared = [node.left, *node.comparators]
        elif isinstance(node, ast.Dict):
            compared = node.keys
        elif isinstance(node, ast.MatchValue):
            compared = [node.value]
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", None) == "startswith":
            compared = node.args
        if any(map(names_a_type, compared)) or getattr(node, "attr", None) in ("is_cuda", "is_cpu"):
            lines.append(node.lineno)
    return lines


@pytest.mark.parametrize("source", ["d.type != 'cpu'", "t in ('cuda', 'x')", "{'cpu': 4}[t]", "x.is_cuda"])
def test_the_search_finds_a_comparison(source):
    assert device_tests(source) == [1]


def test_no_other_module_compares_a_devices_type():
    found = []
    for path in sorted(PACKAGE.rglob("*.py")):
        name = path.relative_to(PACKAGE)
        # report/ may not import torch, and reads only the names in a saved record.
        if name.parts[0] not in ("devices.py", "report"):
            found += [f"{name}:{line}" for line in device_tests(path.read_text(encoding="utf-8"))]
    assert found == []


def test_any_device_has_an_object_and_only_two_are_supported():
    assert [devices.of(name).supported for name in ("cpu", "cuda:1", "meta", "mps")] == [True, True, False, False]
    assert pickle.loads(pickle.dumps(devices.of("cuda:1"))).device == torch.device("cuda", 1)


@pytest.mark.skipif(torch.cuda.is_available() and not torch.cuda.is_tf32_supported(), reason="needs TF32")
def test_the_tf32_tolerance_holds_only_while_tf32_is_on():
    float32, cudnn = {torch.float32}, torch.backends.cudnn
    assert CUDA.tolerance(float32) == 1e-2 > devices.HOST.tolerance(float32)
    assert CUDA.tolerance({torch.float64}) == devices.HOST.tolerance({torch.float64})
    with CUDA.without_tf32():
        assert not cudnn.allow_tf32
        assert CUDA.tolerance(float32) == devices.HOST.tolerance(float32)
        assert CUDA.rounding_unit(float32) == torch.finfo(torch.float32).eps
    assert cudnn.allow_tf32 and CUDA.uses_tf32()


def test_tf32_is_switched_off_under_the_newer_flags_too():
    backends = torch.backends.cudnn.conv, torch.backends.cudnn.rnn, torch.backends.cuda.matmul
    before, mixed = [backend.fp32_precision for backend in backends], ["tf32", "ieee", "tf32"]
    try:
        for backend, precision in zip(backends, mixed, strict=True):
            backend.fp32_precision = precision  # reading allow_tf32 now raises
        with CUDA.without_tf32():
            assert not CUDA.uses_tf32()
        assert [backend.fp32_precision for backend in backends] == mixed
    finally:
        for backend, precision in zip(backends, before, strict=True):
            backend.fp32_precision = precision


_TF32_SETTINGS = """
import os, torch
from torch import backends
from autolayout import devices

def flags():
    older = [torch.get_float32_matmul_precision, lambda: backends.cuda.matmul.allow_tf32]
    newer = [backends, backends.cudnn, backends.cuda.matmul, backends.mkldnn.matmul]
    found = [backend.fp32_precision for backend in newer]
    for read in older:
        try:
            found.append(read())
        except RuntimeError:
            found.append("raises")
    return found

def history(setting, with_block):  # in a process of its own, since torch cannot unset every flag
    reader, writer = os.pipe()
    if os.fork():
        os.close(writer)
        return os.read(reader, 9999).decode()
    try:
        exec(setting)
        before = flags()
        if with_block:
            with devices.of("cuda").without_tf32():
                assert not devices.of("cuda").uses_tf32(), setting
                assert flags().count("raises") <= before.count("raises"), setting
        after = [flags(), backends.cudnn.conv.fp32_precision]
        backends.fp32_precision = "ieee"
        os.write(writer, repr([after, flags()]).encode())
    finally:
        os._exit(0)

for setting in (
    "pass",
    "torch.set_float32_matmul_precision('high')",
    "torch.set_float32_matmul_precision('medium')",
    "backends.cuda.matmul.allow_tf32 = True",
    "backends.fp32_precision = 'tf32'",
    "backends.cudnn.fp32_precision = 'tf32'",
    "backends.cuda.matmul.fp32_precision = 'tf32'",
):
    got, want = history(setting, True), history(setting, False)
    assert want and got == want, (setting, got, want)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_without_tf32_keeps_the_flags_readable_and_leaves_inherited_ones_inherited():
    done = subprocess.run([sys.executable, "-c", _TF32_SETTINGS], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_running_out_of_memory_is_recognised():
    with pytest.raises(RuntimeError) as refused:
        torch.empty(1 << 60, dtype=torch.uint8)
    assert all(map(devices.is_out_of_memory, [refused.value, MemoryError(), torch.OutOfMemoryError()]))
    assert not devices.is_out_of_memory(RuntimeError("shapes differ"))
