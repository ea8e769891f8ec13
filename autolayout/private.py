"""The private names of torch that autolayout relies on. They have been run with torch 2.11 and 2.14.

Each function or class is looked up through ``_find``, which records what it found. A test goes through that record, and
through the attribute names here, so that a torch that drops one fails there first.
"""

from __future__ import annotations

import contextlib
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.utils._python_dispatch
from torch.autograd import forward_ad

PROBES: dict[str, Any] = {}  # by its path below ``torch``, what each lookup found; None where it found nothing


def _find(path: str) -> Any:
    value: Any = torch
    for name in path.split("."):
        value = getattr(value, name, None)
    PROBES[path] = value
    return value


def kernel(name: str) -> Any:
    """Return an operator such as ``mkldnn._convolution_pointwise.binary``, or None where this build lacks it."""
    return without_wrapper(_find(f"ops.{name}"))


def without_wrapper(overload: Any) -> Any:
    """Return the builtin function behind one of ``torch.ops``, which is quicker to call."""
    return getattr(overload, "_op", overload)


def onednn_supports(dtype: torch.dtype) -> bool:
    """Return whether oneDNN has kernels for a dtype on this processor."""
    short = {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(dtype)
    probe = short and _find(f"ops.mkldnn._is_mkldnn_{short}_supported")
    return dtype == torch.float32 or bool(probe and probe())


MODULE_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
HOOK_OPTIONS = ("_forward_pre_hooks_with_kwargs", "_forward_hooks_with_kwargs", "_forward_hooks_always_called")
torch_assert = _find("_assert")
GLOBAL_HOOKS = tuple(_find(f"nn.modules.module._global{name}") for name in MODULE_HOOKS)
WEIGHT_TABLES = ("_parameters", "_buffers")
MODULE_TABLES = (*WEIGHT_TABLES, "_modules")
CALL = "_call_impl"  # what Module.__call__ runs, hooks included. It looks the name up on the instance
COMPILED_CALL = "_compiled_call_impl"  # what it runs instead after Module.compile()
REPLICATE = "_replicate_for_data_parallel"  # how DataParallel copies a module
WRAPPED_CALL = "_wrapped_call"  # what the generated class of a GraphModule runs
# How nn.Module calls forward and finds attributes: the names of those functions' code.
MODULE_MACHINERY = ("_wrapped_call_impl", CALL, "inner", "__getattr__")

# Python modules whose code capture knows by name.
OPERATOR_MODULE = "torch._ops"
PYTREE_MODULES = ("torch.utils._pytree", "torch.fx._pytree")
DISABLE_MODULE = "torch._compile"  # its wrapper hides a function, such as checkpoint(), from torch.compile
MUTATION_GUARD_MODULE = "torch._dynamo.mutation_guard"  # from the first torch.compile on, it wraps Module.__init__

pytree: Any = _find("utils._pytree")
pytree_node_type = _find("utils._pytree._get_node_type")  # every lookup in the registry of pytrees starts here
convolution_with_flags = _find("_convolution")
make_subclass = _find("Tensor._make_subclass")  # as nn.Parameter wraps a tensor
is_batched: Callable[[torch.Tensor], bool] = _find("_C._functorch.is_legacy_batchedtensor")  # by is_grads_batched
is_transformed: Callable[[torch.Tensor], bool] = _find("_C._functorch.is_functorch_wrapped_tensor")

dict_version: Callable[[dict], int] | None = _find("_C._dynamo.guards.dict_version")
lazy_clone = _find("_lazy_clone")
_TensorGuards = _find("_C._dynamo.guards.TensorGuards")
# Takes a tuple of sizes, a tuple of strides and a dtype. It skips the dispatcher, and takes a third of the time.
empty_strided_cpu = _find("_C._dynamo.guards._empty_strided_cpu")


def storage_id(tensor: torch.Tensor) -> int:
    """Return a number that is the same for exactly those tensors that share a storage."""
    return tensor.untyped_storage()._cdata


def cpp_address(value: torch.Tensor | torch.UntypedStorage) -> int:
    """Return the address of the C++ object behind a plain tensor or a storage."""
    return value._cdata


def with_negative_bit(tensor: torch.Tensor) -> torch.Tensor:
    """Return a view that differs from a tensor in its dispatch keys alone."""
    return torch._neg_view(tensor)


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    """Hide the block's operators from torch function modes and dispatch modes."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


# Where a tensor's data lies. Unlike data_ptr, const_data_ptr (torch 2.12 and newer) leaves a lazy clone uncopied.
address: Callable[[torch.Tensor], int] = _find("Tensor.const_data_ptr") or torch.Tensor.data_ptr
version_counter: Callable[[torch.Tensor], int] = operator.attrgetter("_version")  # raises for an inference tensor


def version(tensor: torch.Tensor) -> int:
    """Return a tensor's count of writes. An inference tensor keeps none, and gives 0."""
    return 0 if tensor.is_inference() else tensor._version


def before_dynamo(function: Any) -> Any:
    """Return the ``__init__`` or ``__setstate__`` of Module that Dynamo's first run wrapped, or else the argument."""
    if getattr(function, "__module__", None) != MUTATION_GUARD_MODULE:
        return function
    return function.__closure__[0].cell_contents


def is_compiling_flag(namespace: dict[str, Any], name: str) -> bool:
    """Return whether a global is the one that ``torch.compiler.is_compiling()`` returns."""
    return name == "_is_compiling_flag" and namespace is vars(torch.compiler)


def unsaved_buffers(module: torch.nn.Module) -> list[tuple[str, Any]]:
    """Return a module's own buffers that are not persistent, with their names."""
    return [item for item in module._buffers.items() if item[0] in module._non_persistent_buffers_set]


def has_current_flat_weights(module: Any) -> bool:
    """Return whether a recurrent module's next call will leave its list of weights as it is."""
    return not module._weights_have_changed()


def same_metadata(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Return a test that as many other tensors have the types, dispatch keys, dtypes, shapes and strides of these."""
    return _TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def metadata_check(tensors: Sequence[torch.Tensor]) -> Callable[[], bool]:
    """Return a fast test that no shape, stride, dtype, device or requires_grad has changed. It may err to False."""
    plain = all(type(t) in (torch.Tensor, torch.nn.Parameter) and t.layout == torch.strided for t in tensors)
    if plain and tensors:
        check = same_metadata(tensors)
        return lambda: check(*tensors)

    def read() -> list[tuple]:
        return [
            (t.shape, t.layout == torch.strided and t.stride(), t.dtype, t.device, t.requires_grad) for t in tensors
        ]

    before = read()
    return lambda: read() == before


_functorch_active = _find("_C._are_functorch_transforms_active")
_dispatch_modes = _find("_C._len_torch_dispatch_stack")
_dispatch_mode_at = _find("_C._get_dispatch_stack_at")
_function_modes = _find("_C._len_torch_function_stack")
_function_mode_at = _find("_C._get_function_stack_at")
_find("autograd.forward_ad._current_level")


def interception() -> str | None:
    """Return what expects to see the model's operators or modules one by one, or None if nothing does."""
    if any(GLOBAL_HOOKS):
        return "a global module hook is registered"
    if _functorch_active() or forward_ad._current_level >= 0:
        return "a torch.func transform or forward-mode AD is active"
    for index in range(_dispatch_modes()):
        if not hasattr(_dispatch_mode_at(index), "changes_no_operator"):
            return "a torch dispatch mode is active"
    for index in range(_function_modes()):
        # torch.set_default_device is a mode too, and a harmless one.
        if type(_function_mode_at(index)).__name__ != "DeviceContext":
            return "a torch function mode is active"
    return None


@contextlib.contextmanager
def without_function_mode(mode: Any) -> Iterator[None]:
    """Take a torch function mode off this thread's stack for the length of the block, if it is the innermost."""
    with contextlib.ExitStack() as stack:
        if _function_modes() and _function_mode_at(_function_modes() - 1) is mode:
            mode.__exit__(None, None, None)
            stack.callback(mode.__enter__)
        yield


def exported_keywords() -> list[str]:
    """Return the names of the keywords that torch.export has appended, by position, to a graph's arguments."""
    frame: Any = sys._getframe()
    while frame is not None:
        if frame.f_globals.get("__name__") == "torch.export._trace" and "self" in frame.f_locals:
            return list(frame.f_locals.get("kwargs", ()))
        frame = frame.f_back
    return []


_OPERATOR_TYPES = _find("_ops.OpOverload"), _find("_ops.OpOverloadPacket")


def is_custom_operator(function: object) -> bool:
    """Return whether a function is one of ``torch.ops``."""
    return isinstance(function, _OPERATOR_TYPES)


def managed_by_fsdp(module: torch.nn.Module) -> bool:
    """Return whether FSDP shards a module's weights."""
    return bool(vars(module).get("_is_fsdp_managed_module"))


def initialize_lazy(module: Any, args: tuple, kwargs: dict[str, Any]) -> None:
    """Give a lazy module its weights for these arguments, without running it."""
    if hasattr(module, "_initialize_hook"):
        module._infer_parameters(module, args, kwargs)


_TorchDispatchMode = _find("utils._python_dispatch.TorchDispatchMode")


def dispatch_mode_class() -> Any:
    """Return the base class of modes that see every aten operator."""
    return _TorchDispatchMode


# Unlike a mode's own __enter__ and __exit__, these take one step, which Ctrl-C cannot split.
push_dispatch_mode: Callable[[Any], None] = _find("_C._push_on_torch_dispatch_stack")
_pop_dispatch_mode = _find("_C._pop_torch_dispatch_stack")


def pop_dispatch_mode(mode: Any) -> None:
    """Take a dispatch mode off this thread's stack, if it is the innermost."""
    if _dispatch_modes() and _dispatch_mode_at(_dispatch_modes() - 1) is mode:
        _pop_dispatch_mode(None)


def default_arguments(overload: Any) -> dict[str, Any]:
    """Return the names of an aten operator's arguments, in order, each with its default or None."""
    return {argument.name: argument.default_value for argument in overload._schema.arguments}


def writes_an_argument(overload: Any) -> bool:
    """Return whether an aten operator's schema says that it works in place, or has ``out`` arguments."""
    return overload._schema.is_mutable


is_profiling: Callable[[], bool] = _find("_C._autograd._profiler_enabled")  # on this thread
_find("autograd.profiler._is_profiler_enabled")


def is_any_thread_profiling() -> bool:
    """Return whether torch.profiler is recording, whichever thread started it."""
    return is_profiling() or getattr(torch.autograd.profiler, "_is_profiler_enabled", False)


_will_execute = _find("_C._will_engine_execute_node")
backward_reaches_all: Callable[[], bool] = _find("autograd._is_checkpoint_valid")  # False if it was given ``inputs``


def will_backward_reach(node: Any) -> bool:
    """Return whether the running backward pass uses the gradient that flows into an autograd node."""
    try:
        return _will_execute(node)
    except RuntimeError:  # it is a leaf whose gradient torch.autograd.grad returns, or no backward pass is running
        return True


_graph_task = _find("_C._current_graph_task_id")


def in_backward() -> bool:
    """Return whether this thread is running a backward pass."""
    return _graph_task() != -1


_top_hooks = _find("_C._autograd._top_saved_tensors_default_hooks")
# The closure variables through which torch.utils.checkpoint's pack hooks hold their checkpoint.
CHECKPOINT_IN_FORWARD, CHECKPOINT_IN_RECOMPUTATION = "frame", "target_frame_ref"


_pop_hooks = _find("_C._autograd._pop_saved_tensors_default_hooks")
_push_hooks = _find("_C._autograd._push_saved_tensors_default_hooks")


@contextlib.contextmanager
def without_saved_tensor_hooks() -> Iterator[None]:
    """Take this thread's saved-tensor hooks, a checkpoint's among them, off their stack for the length of the block."""
    with contextlib.ExitStack() as stack:
        while (hooks := _top_hooks(False)) is not None:
            _pop_hooks()
            stack.callback(_push_hooks, *hooks)
        yield


_lift_exclusion = _find("_C._SetExcludeDispatchKeyGuard")
_AUTOGRAD_KEYS = [
    _find(f"_C.DispatchKey.{name}") for name in ("AutogradFunctionality", "AutogradOther", "ADInplaceOrView")
]


@contextlib.contextmanager
def with_autograd() -> Iterator[None]:
    """Let autograd record inside the kernel of a custom operator, where the dispatcher has switched it off."""
    with contextlib.ExitStack() as stack:
        for key in _AUTOGRAD_KEYS:
            stack.enter_context(_lift_exclusion(key, False))
        yield


@contextlib.contextmanager
def without_tensor_hooks(tensors: Sequence[torch.Tensor]) -> Iterator[None]:
    """Take away what ``register_hook`` has added to some tensors, for the length of the block."""
    with contextlib.ExitStack() as stack:
        for hooks in filter(None, [tensor._backward_hooks for tensor in tensors]):
            stack.callback(hooks.update, dict(hooks))
            hooks.clear()
        yield


fake_mode = _find("_subclasses.FakeTensorMode")  # tensors that are made under it have no data


def present_value(number: Any) -> Any:
    """Return a symbolic number's value in the call that is being compiled, without a guard, and all else as it is."""
    if not isinstance(number, (torch.SymInt, torch.SymFloat)):
        return number
    if number.node.hint is None:
        raise RuntimeError("a size depends on a tensor's values")
    return number.node.hint


_eval_frame = _find("_C._dynamo.eval_frame")


def never_compile_alone(function: Any) -> None:
    """Keep Dynamo from starting a graph at a function, or below it. It can still trace it as part of a caller."""
    skip = _eval_frame._FrameAction.SKIP
    _eval_frame.set_code_exec_strategy(function.__code__, _eval_frame._FrameExecStrategy(skip, skip))


def compiler_errors() -> tuple[type[Exception], ...]:
    """Return what ``torch.compile`` raises when it cannot compile a function. Dynamo must have been imported."""
    return _find("_dynamo.exc.TorchDynamoException"), _find("_dynamo.exc.FailOnRecompileLimitHit")


def without_donated_buffers() -> contextlib.AbstractContextManager[Any]:
    """Return a context in which ``torch.compile`` makes a backward pass that leaves its saved tensors intact."""
    return _find("_functorch.config").patch(donated_buffer=False)


def allow_retain_graph(results: Sequence[torch.Tensor]) -> None:
    """Let a backward pass that was compiled ``without_donated_buffers`` run twice, once that context has been left.

    torch then takes its missing list of donated buffers for one that is not empty (torch 2.11 and 2.14).
    """
    for result in results:
        node = (result if result._base is None else result._base).grad_fn
        metadata = getattr(getattr(node, "_forward_cls", None), "metadata", None)
        if metadata is not None and getattr(metadata, "bw_donated_idxs", []) is None:
            metadata.bw_donated_idxs = []


def pack_hook() -> Callable[..., Any] | None:
    """Return the hook that autograd would now pass a saved tensor to, if there is one."""
    hooks = _top_hooks(False)
    return None if hooks is None else hooks[0]


CONVOLUTION = _find("ops.aten._convolution.default")  # every float convolution passes through it
KEYS_AFTER_BACKEND_SELECT = _find("_C._dispatch_keyset_full_after")(_find("_C.DispatchKey.BackendSelect"))
destroy_library: Callable[[torch.library.Library], None] = _find("library.Library._destroy")
