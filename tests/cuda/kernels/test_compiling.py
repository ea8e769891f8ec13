"""Compile the kernels for real GPUs, through their own launchers. Only the driver, which would run them, is a mock."""

import contextlib
import re
import subprocess
import sys
import tempfile
import types
from unittest import mock

import pytest
import torch

from autolayout.implementations.cuda import toolkit
from autolayout.implementations.patterns.epilogue import Epilogue
from autolayout.implementations.portable.stem import widened
from tests.cuda.child import scenario

SWEEPS = {"conv_epilogue", "norm_sums", "norm_apply", "norm_gradient_sums", "norm_gradient_apply"}
KERNELS = {*SWEEPS, "norm_statistics", "norm_gradient_terms", "widen_channels"}
_drivers = {}


def registers_and_spills(cubin):
    """What each thread of a binary uses: its registers, and its bytes of local memory."""
    import triton

    with tempfile.NamedTemporaryFile(suffix=".cubin", buffering=0) as file:
        file.write(cubin)
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack, local = map(int, re.search(r"REG:(\d+) STACK:(\d+) SHARED:\d+ LOCAL:(\d+)", usage).groups())
    return registers, stack + local


class Driver:
    """Says that there is a GPU of one architecture, and notes what is launched on which of its streams."""

    def __init__(self, architecture):
        self.architecture, self.stream, self.launched = architecture, 0, []
        self.utils = types.SimpleNamespace(
            load_binary=lambda name, cubin, *rest: (object(), object(), *registers_and_spills(cubin), 1024),
            unload_module=lambda module: None,
            get_device_properties=lambda device: {"max_shared_mem": 48 << 10},
        )

    def get_current_device(self):
        return self.architecture  # Triton keeps a target for each device

    def get_current_stream(self, device):
        return self.stream

    def get_current_target(self):
        from triton.backends.compiler import GPUTarget

        return GPUTarget("cuda", self.architecture, 32)

    def launcher_cls(self, source, metadata):
        def launch(x, y, z, stream, function, packed, described, enter, leave, *arguments):
            assert 0 < x < 2**31 and y == z == 1
            for kind, value in zip(source.signature.values(), arguments, strict=True):
                if kind != "constexpr":
                    assert type(value) is {"*": torch.Tensor, "i": int, "f": float}[kind[0]], (kind, value)
                    assert kind != "i32" or value < 2**31
            self.launched.append((metadata.name, stream))

        return launch


def kernels():
    from autolayout.implementations.cuda.kernels import epilogue, launch, norm_backward, norm_forward, widen

    modules = epilogue, norm_backward, norm_forward, widen
    return [value for module in modules for value in vars(module).values() if isinstance(value, launch.Kernel)]


def binaries():
    return [compiled for kernel in kernels() for compiled in kernel._compiled.values()]


@contextlib.contextmanager
def gpu(architecture, folder):
    import triton

    for kernel in kernels():
        kernel._compiled.clear()  # Triton's own cache stays, and spares a later test the compiling
    driver = _drivers.setdefault(architecture, Driver(architecture))
    driver.stream, driver.launched = 0, []
    triton.runtime.driver.set_active(driver)
    with triton.knobs.cache.scope():
        triton.knobs.cache.dir = str(folder)
        yield driver


def image(shape, dtype):
    return torch.empty(shape, dtype=dtype, device="meta", memory_format=torch.channels_last)


def run_epilogue(shape, dtype, activation="relu"):
    from autolayout.implementations.cuda.kernels.epilogue import finish

    y = image(shape, dtype)
    finish(y, y.new_empty(shape[1]), y, Epilogue(activation=activation))


def run_norm(shape, dtype, width=0, activation="relu", result=None):
    """With no width, BatchNorm with a residual. Otherwise GroupNorm after a bias."""
    from autolayout.implementations.cuda.kernels.norm_backward import backward
    from autolayout.implementations.cuda.kernels.norm_forward import Norm, forward

    norm = Norm(width or 1, 1e-5, Epilogue(activation=activation), result or dtype, pools_batch=not width)
    x, vector = image(shape, dtype), torch.empty(shape[1], device="meta")
    if width:
        y, table = forward(norm, (None, None), x, vector[None], vector, vector, None)
    else:
        y, table = forward(norm, (vector, vector), x, None, vector, vector, x)
    backward(norm, y, x, None if width else y, table, True)


def run_all(shape, dtype):
    run_epilogue(shape, dtype)
    run_norm(shape, dtype)
    widened(torch.empty(shape[0], 3, *shape[2:], device="meta"), 8, dtype, with_triton=True)


def assert_efficient(most_registers=128):
    """No kernel spills, and every pass over an image moves it in 128-bit pieces."""
    for compiled in binaries():
        registers, spilled = registers_and_spills(compiled.asm["cubin"])
        assert not spilled, (compiled.name, compiled.src.constants)
        accesses = re.findall(r"\b(?:ld|st)\.global\S*", compiled.asm["ptx"])
        narrow = {access for access in accesses if not access.endswith((".v4.b32", ".v2.b64"))}
        assert accesses and "atom." not in compiled.asm["ptx"]  # without atomics, results repeat exactly
        if compiled.name in SWEEPS:
            # With 128, two programs of 256 threads fit the 65,536 registers of a multiprocessor.
            assert registers <= most_registers, (compiled.name, registers, compiled.src.constants)
            # A reduction stores one number for each channel.
            allowed = {"st.global.b32"} if compiled.name.endswith("sums") else set()
            assert narrow <= allowed, (compiled.name, narrow)
        elif compiled.name == "widen_channels":
            assert not any(access.startswith("st") for access in narrow)


@pytest.mark.parametrize(
    ("architecture", "dtype"),
    [(80, torch.bfloat16), (90, torch.float16), pytest.param(90, torch.float32, marks=pytest.mark.slow)],
    ids=str,
)
@scenario
def test_every_kernel_compiles_with_128_bit_loads_and_no_spills(architecture, dtype, tmp_path):
    with gpu(architecture, tmp_path):
        run_all((8, 72, 14, 14), dtype)
        run_norm((8, 72, 14, 14), dtype, 9, "silu")
        assert {compiled.name for compiled in binaries()} == KERNELS
        assert all(f".target sm_{architecture}" in compiled.asm["ptx"] for compiled in binaries())
        assert_efficient()


@pytest.mark.slow
@scenario
def test_every_activation_and_extreme_width_compiles_without_spills(tmp_path):
    with gpu(90, tmp_path):
        for activation in sorted(toolkit.ACTIVATIONS):
            run_norm((2, 72, 8, 8), torch.float16, 9, activation)
        run_norm((2, 32, 8, 8), torch.float16, 1, "gelu", torch.float32)
        run_norm((2, toolkit.WIDEST_GROUP, 8, 8), torch.float16, toolkit.WIDEST_GROUP)
        assert_efficient(most_registers=160)  # GELU's backward on a float32 gradient fits only one program


@scenario
def test_a_new_size_compiles_nothing_and_any_stream_is_used(tmp_path):
    with gpu(90, tmp_path) as driver:
        run_all((1, 72, 4, 4), torch.float16)  # sizes of 1 and of 16 are those that Triton would specialize on
        for compiled in binaries():
            kinds = list(compiled.src.signature.values())
            assumed = [kinds[path[0]] for path, attributes in compiled.src.attrs.items() if attributes]
            assert all(kind.startswith("*") for kind in assumed), compiled.name
            parameters = compiled.src.fn.params
            assert all(parameters[at].is_constexpr or v is None for (at,), v in compiled.src.constants.items())
        spent, count = toolkit.seconds_compiling(), len(driver.launched)
        driver.stream = 7
        shapes = [(3, 72, 7, 5), (1, 72, 1, 2), (64, 256, 56, 56), (1, 2048, 2000, 2000), (2, 64, 40000, 40000)]
        for shape in shapes:
            run_all(shape, torch.float16)
        assert toolkit.seconds_compiling() == spent and len(binaries()) == len(KERNELS)
        assert [stream for _, stream in driver.launched[count:]] == [7] * count * len(shapes)


@scenario
def test_on_rocm_a_kernel_for_small_tensors_is_not_reused_past_2_gib(tmp_path):
    from triton.backends.compiler import GPUTarget

    from autolayout.implementations.cuda.kernels.epilogue import conv_epilogue

    launched = []
    with (
        gpu(0, tmp_path) as driver,
        mock.patch.object(torch.version, "hip", "7.0"),
        mock.patch.object(conv_epilogue, "_options", {"num_warps": 4}),
    ):
        driver.get_current_target = lambda: GPUTarget("hip", "gfx942", 64)
        driver.utils.load_binary = lambda *arguments: (object(), object(), 32, 0, 1024)
        driver.launcher_cls = lambda source, metadata: lambda *arguments: launched.append(source)
        for shape in (1, 64, 8, 8), (64, 64, 1024, 1024), (2, 64, 8, 8):
            run_epilogue(shape, torch.float16)
    assert [["tt.pointer_range", 32] in source.attrs[(0,)] for source in launched] == [True, False, True]


@scenario
def test_compiling_stops_at_its_budget_but_only_during_trials(tmp_path):
    shape = (2, 64, 4, 4)
    with gpu(90, tmp_path) as driver, mock.patch.object(toolkit, "COMPILE_LIMIT_S", 1e-9):
        with toolkit.compile_limit():
            run_epilogue(shape, torch.float16)
            with pytest.raises(toolkit.CompileBudgetError, match="conv_epilogue is not compiled yet"):
                run_epilogue(shape, torch.float16, "none")
            run_epilogue(shape, torch.float16)
        run_epilogue(shape, torch.float16, "none")
        assert len(driver.launched) == 3


@scenario
def test_the_reason_is_given_where_triton_cannot_run(tmp_path):
    import triton

    ask = toolkit.why_no_triton.__wrapped__
    with gpu(90, tmp_path) as driver, mock.patch.dict("os.environ", CC=sys.executable):
        assert ask() is None
        with mock.patch.object(driver, "get_current_target", side_effect=OSError("no Python.h")):
            assert ask() == "Triton cannot start: OSError: no Python.h"
        with mock.patch.dict("os.environ", CC="missing-cc"):
            assert ask() == "Triton needs a C compiler to launch kernels, and there is no missing-cc"
        with mock.patch.object(triton, "__version__", "3.2.0"):
            assert ask() == "it needs Triton 3.6 or later, and this is 3.2.0"
        with mock.patch.dict(sys.modules, triton=None):
            assert ask() == "Triton is not installed"
