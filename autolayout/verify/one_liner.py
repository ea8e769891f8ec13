"""The rival in the race: the model and its inputs converted with ``to(memory_format=torch.channels_last)``."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import nn

from autolayout import devices
from autolayout.core.arguments import tensors_in
from autolayout.core.layout import FORMATS
from autolayout.layers import rules
from autolayout.layers.partition import Partition
from autolayout.sandbox.subject import Sample, Workload

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def convert_inputs(sample: Sample) -> None:
    """Put a throwaway sample's images in channels_last, in place."""
    for tensor in tensors_in(sample):
        if tensor.dim() in FORMATS and tensor.is_floating_point():
            tensor.data = tensor.data.contiguous(memory_format=FORMATS[tensor.dim()])


def _misses_the_image(module: Any) -> bool:
    settings = module.stride, module.padding, module.dilation
    return not module.transposed and rules.can_miss_the_image(module.kernel_size, *settings)


def _crashes_in_backward(module: Any) -> bool:
    # Not module.weight.shape: reading a parametrized weight runs the user's code, and advances a spectral norm.
    shape = (module.out_channels // module.groups, module.in_channels // module.groups, *module.kernel_size)
    return rules.can_crash(shape, module.stride, module.transposed)


def hazard(workload: Workload, partitions: Sequence[Partition]) -> str | None:
    """Return why running the one-liner could corrupt the process, or None if it is safe to race."""
    if not devices.of(workload.device).uses_onednn:
        return None
    convolutions = [module for module in workload.model.modules() if isinstance(module, _CONVOLUTIONS)]
    barriers = {barrier for partition in partitions for barrier in partition.analysis.barriers.values()}
    if rules.MISSES_THE_IMAGE in barriers or any(map(_misses_the_image, convolutions)):
        return f"not run: {rules.MISSES_THE_IMAGE.reason}"
    if not workload.training:
        return None
    nodes = [node for partition in partitions for node in partition.program.graph.nodes]
    if rules.GROUP_NORM_CRASHES and any(map(rules.norms_a_frozen_input, nodes)):
        return f"not run: {rules.GROUP_NORM_CRASHES}"
    if rules.CRASHES in barriers or any(map(_crashes_in_backward, convolutions)):
        return f"not run: {rules.CRASHES.reason}"
    return None
