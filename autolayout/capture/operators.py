"""What the tracer has to know about torch functions beyond what running them shows."""

from __future__ import annotations

import functools
import types
from typing import Any

import torch
from torch import fx

from autolayout import private
from autolayout.guards.sources import names as names

GETATTR, LEN = getattr, len

CONVOLUTIONS = names("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d")
SIZES = names("shape size numel nelement __len__")
# Fixed by the dtypes, devices and ranks of the arguments, which every call is checked for.
STATIC = names(
    "dim ndim ndimension dtype device layout is_cuda is_cpu is_mps is_xpu is_xla is_meta is_sparse is_nested is_mkldnn "
    "is_quantized is_floating_point is_complex element_size itemsize get_device result_type"
)
NO_TENSORS = names("_assert _set_grad_enabled promote_types can_cast _parse_to")
MEMORY_READS = names("stride is_contiguous storage_offset dim_order requires_grad")
VALUE_READS = names(
    "item tolist numpy __bool__ __int__ __float__ __index__ __array__ __contains__ equal allclose is_nonzero data_ptr"
)
FIXED_LENGTH = names("lstm gru")  # of the tuple that they return
RANK_VARIES = names("squeeze squeeze_ squeeze_copy")


def identify(function: Any) -> tuple[str, Any, str, tuple]:
    """Return a torch function as an fx opcode, a target, a short name, and arguments to append."""
    name = getattr(function, "__name__", type(function).__name__)
    if name == "__get__":
        owner = function.__self__
        attribute = getattr(owner, "__name__", None) or owner.fget.__name__
        return "call_function", GETATTR, attribute, (attribute,)
    owner_name = getattr(function, "__qualname__", "").partition(".")[0]
    if owner_name in ("Tensor", "TensorBase") and hasattr(torch.Tensor, name):
        return "call_method", name, name, ()
    return "call_function", function, str(function) if private.is_custom_operator(function) else name, ()


def op_name(node: fx.Node) -> str:
    """Return a node's operation, such as ``conv2d`` or ``add_``. Only torch's own functions get a bare name."""
    if node.op == "call_method":
        return str(node.target)
    if node.op != "call_function":
        return node.op
    if node.target is GETATTR:
        return str(node.args[1])
    target: Any = node.target
    if private.is_custom_operator(target):
        return str(target)
    home, name = getattr(target, "__module__", None) or "torch", getattr(target, "__name__", "function")
    known = home.partition(".")[0] in ("torch", "_operator", "builtins", "math", "autolayout")
    return name if known else f"{home}.{name}"


@functools.cache
def _may_draw(name: str) -> bool:
    operator: Any = getattr(torch.ops.aten, name, None)
    if not private.is_custom_operator(operator):
        return True
    return any(torch.Tag.nondeterministic_seeded in getattr(operator, form).tags for form in operator.overloads())


def may_draw(function: Any, name: str) -> bool:
    """Return False for a compiled function whose operator is known to draw no random numbers."""
    return not isinstance(function, (types.BuiltinFunctionType, types.MethodDescriptorType)) or _may_draw(name)


def draws_at_a_rate(name: str) -> bool:
    """Return whether an operation takes a probability, and skips its draw and its copy when that is zero."""
    return "dropout" in name or "attention" in name


def has_tensor_rate(name: str, pending: Any) -> bool:
    """Return whether such an operation may draw, and takes its probability from a tensor."""
    if not draws_at_a_rate(name) or not pending.kwargs.get("training", True):
        return False
    return any(tensor.numel() == 1 for tensor in pending.tensors[1:])


def updated_statistics(name: str, target: Any, pending: Any) -> list[torch.Tensor]:
    """Return the running statistics that a norm updated. It does so without touching their version counters."""
    if name not in ("batch_norm", "instance_norm", "native_batch_norm"):
        return []
    training = pending.kwargs.get("training", pending.kwargs.get("use_input_stats", pending.args[5:6] == (True,)))
    first = 1 if getattr(target, "__module__", "") == "torch.nn.functional" else 3
    statistics = [*pending.args[first : first + 2], *map(pending.kwargs.get, ("running_mean", "running_var"))]
    return [t for t in pending.tensors if pending.nodes[id(t)] in statistics] if training else []
