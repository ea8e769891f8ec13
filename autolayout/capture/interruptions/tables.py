"""What an interruption may call. Anything that is not named here keeps its module in Python."""

from __future__ import annotations

import builtins
import collections
import logging
import math
import time

import numpy as np
import torch

from autolayout import private
from autolayout.guards.sources import names

# Attributes of a tensor, and functions of torch and NumPy. None of them writes to its arguments or draws a number.
METADATA = names("shape size dim ndim numel nelement dtype device is_cuda is_floating_point is_tensor element_size")
REDUCTIONS = names("any all max min amax amin sum mean std var norm count_nonzero")  # over everything, by default
POINTWISE = names("isnan isinf isfinite abs square pow sqrt exp log detach float double logical_not eq ne gt ge lt le")
READS_VALUES = REDUCTIONS | POINTWISE | names(
    "item tolist numpy equal allclose clone cpu cuda to half bfloat16 long int bool contiguous data T view reshape "
    "flatten squeeze unsqueeze permute transpose t chunk split unbind cat stack concatenate argmax argmin median topk "
    "quantile histc unique nonzero aminmax sigmoid softmax log_softmax tanh clamp round add sub mul div matmul mm bmm "
    "einsum maximum minimum where adaptive_avg_pool2d adaptive_max_pool2d avg_pool2d max_pool2d interpolate "
    "normalize mse_loss l1_loss vector_norm copy astype"
)  # fmt: skip
# Of tensors, strings and containers.
OTHER_ATTRIBUTES = names(
    "requires_grad grad_fn is_leaf stride is_contiguous data_ptr register_hook retain_grad values indices items keys "
    "get format join startswith endswith upper lower strip replace ljust rjust __class__ __name__"
)
ATTRIBUTES = METADATA | READS_VALUES | OTHER_ATTRIBUTES

_HOMES = (torch, torch.nn.functional, torch.linalg)
_NUMPY = REDUCTIONS | names("isnan isinf isfinite array asarray stack concatenate prod")
# By id, since not all callables can be hashed. These return tensors and numbers.
TENSOR_FUNCTIONS = {
    id(vars(home)[name]): name for home in _HOMES for name in METADATA | READS_VALUES if callable(vars(home).get(name))
} | {id(vars(np)[name]): name for name in _NUMPY if name in vars(np)}
# These only look at their arguments, which may be any objects, and return a number or a text.
INSPECTORS = {id(getattr(builtins, name)) for name in names("len isinstance str repr id hasattr format bool int float")}
INSPECTORS |= set(map(id, (math.isnan, math.isinf, math.isfinite, math.sqrt, math.prod, time.time, time.perf_counter)))
INSPECTORS |= set(map(id, (torch.is_grad_enabled, private.torch_assert, logging.Logger.isEnabledFor)))
# These may iterate over their arguments, and return what they find there.
COLLECTORS = {
    id(getattr(builtins, name))
    for name in names("abs round any all min max sum list tuple dict set sorted reversed enumerate zip range")
}

CONTAINERS = (list, dict, set, collections.deque, collections.OrderedDict, collections.defaultdict, collections.Counter)
CONTAINER_WRITES = names("append appendleft extend insert add update setdefault clear pop __setitem__")
LOG_LEVELS = {
    "debug": logging.DEBUG,
    "info": logging.INFO,
    "warning": logging.WARNING,
    "error": logging.ERROR,
    "critical": logging.CRITICAL,
    "log": None,
}
