"""Decide whether a convolution's result has to be exactly zero where its input is zero.

A direct convolution of zeros gives zeros. Winograd's algorithm leaves rounding noise there from the rest of the tile.
That is harmless to a smooth function of the result, but not to ``count == 0`` or ``y / count`` in a partial
convolution, and the sample need not contain the zeros that would show it.
"""

from __future__ import annotations

from torch import fx

from autolayout.capture.operators import CONVOLUTIONS, SIZES, names
from autolayout.capture.program import TensorMeta, info, values_in
from autolayout.implementations.patterns.geometry import conv_operands
from autolayout.layers.rules import METADATA, NEW_AXES, NORMS, POOLS, argument, kind
from autolayout.layers.site import Site
from autolayout.plan.records import TRAINING

# Their derivative jumps at zero, so their backward pass compares with zero.
_KINKED = names("relu relu6 leaky_relu prelu selu hardtanh abs clamp clamp_min clamp_max clip maximum minimum")
# A small change in any floating-point operand makes a small change in the result.
_SMOOTH = _KINKED | POOLS | NEW_AXES | names(
    "add iadd sub isub rsub mul imul neg square lerp addcmul matmul bmm einsum scaled_dot_product_attention mean sum "
    "amax amin elu celu gelu silu mish hardswish hardsigmoid sigmoid tanh softplus softsign glu softmax log_softmax "
    "dropout dropout1d dropout2d dropout3d max_pool1d avg_pool1d adaptive_avg_pool1d cat concat concatenate stack pad "
    "chunk split unbind getitem narrow flip roll expand repeat view contiguous clone detach to float pixel_shuffle "
    "pixel_unshuffle channel_shuffle where masked_fill"
)  # fmt: skip
_NORMS = NORMS | {"layer_norm"}
_AFFINE = CONVOLUTIONS | {"linear"}
_DIVISIONS = names("div truediv itruediv true_divide")


def needs_exact_zeros(site: Site) -> bool:
    """Return whether noise in place of a convolution's zeros might change the model's result by more than that noise.

    The result is followed through smooth operations, up to a norm or a layer with a bias, after which zero is no
    longer a special value. Any other use counts as a need, including every operation that is not known here.

    Args:
        site: A site with one convolution among its nodes.
    """
    convolution = next(node for node in site.nodes if kind(node) in CONVOLUTIONS)
    has_bias = conv_operands(convolution)[2] is not None
    smooth = _SMOOTH
    if site.mode == TRAINING and not has_bias:
        smooth = _SMOOTH - _KINKED
    seen, pending = {convolution}, [convolution]
    while pending:
        value = pending.pop()
        for user in value.users:
            if user.op == "output":
                # A submodule's graph returns to code that was not traced, and a mask is computed without a bias.
                if info(user).module or not has_bias:
                    return True
            elif _reads_only_sizes(user) or _moves_zero(user, value):
                continue
            elif not _is_smooth(site, user, value, smooth):
                return True
            elif user not in seen:
                seen.add(user)
                pending.append(user)
    return False


def _reads_only_sizes(node: fx.Node) -> bool:
    return kind(node) in METADATA or kind(node) in SIZES


def _is_only_input(node: fx.Node, value: fx.Node) -> bool:
    """Return whether a value is a node's first argument and none of its others."""
    uses = sum(other is value for other in values_in((node.args, tuple(node.kwargs.values()))))
    return uses == 1 and argument(node, 0, "input") is value


def _moves_zero(node: fx.Node, value: fx.Node) -> bool:
    """Return whether a node is a norm of the value, or a convolution or linear layer that adds a bias to it."""
    if info(node).opaque or not _is_only_input(node, value):
        return False
    return kind(node) in _NORMS or (kind(node) in _AFFINE and conv_operands(node)[2] is not None)


def _is_smooth(site: Site, node: fx.Node, value: fx.Node, smooth: frozenset[str]) -> bool:
    """Return whether a node is a smooth function of the value, and passes it on only through its own result."""
    node_info = info(node)
    if node_info.opaque or any(site.is_overwritten(node.all_input_nodes[index]) for index in node_info.writes):
        return False
    if not all(
        isinstance(result, TensorMeta) and result.dtype.is_floating_point for result in values_in(node_info.value)
    ):
        return False
    if kind(node) in _DIVISIONS:
        return _is_only_input(node, value) and not node.kwargs
    return kind(node) in smooth or kind(node) in _AFFINE
