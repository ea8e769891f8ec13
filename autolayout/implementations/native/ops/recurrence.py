"""``native_recurrence``: an LSTM or a GRU whose final state is not used."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import fx

from autolayout.capture.program import values_in
from autolayout.core.layout import channels_last
from autolayout.implementations.native import abi, layer, library
from autolayout.implementations.native.ops import attention, products
from autolayout.implementations.native.ops.weights import ConvolutionWeights, Weights
from autolayout.implementations.native.planner import broadcasting, strided
from autolayout.implementations.native.planner.builder import Builder
from autolayout.implementations.native.planner.calls import Arguments, KernelCall, WorkSize
from autolayout.implementations.native.planner.strided import Computed, Strided
from autolayout.implementations.native.planner.values import Declined, round_up
from autolayout.implementations.patterns.geometry import pointwise
from autolayout.layers.implementation import GraphView, Match, Pattern
from autolayout.layers.rules import kind
from autolayout.layers.site import Site

_GATES = {"lstm": 4, "gru": 3}


class _Settings(NamedTuple):
    """The arguments of ``torch.lstm`` and ``torch.gru``."""

    input: fx.Node
    state: Any
    weights: Sequence[fx.Node]
    has_biases: bool
    layers: int
    dropout: float
    train: bool
    bidirectional: bool
    batch_first: bool


def _by_vector(tensors: Sequence[torch.Tensor], gates: int) -> torch.Tensor:
    """Return each direction's weight or bias with its rows in the kernel's order, and zeros in spare lanes."""
    rows = torch.stack(list(tensors)).reshape(len(tensors), gates, len(tensors[0]) // gates, -1)
    rows = F.pad(rows, (0, 0, 0, -rows.shape[2] % library.lanes()))
    return rows.unflatten(2, (-1, library.lanes())).transpose(1, 2).flatten(0, 3)


class _Layer:
    """One layer's weights for csrc/inference/recurrence.c, from each direction's in torch's order."""

    def __init__(self, directions: Sequence[Sequence[torch.Tensor]], gates: int) -> None:
        of_input, of_state, *biases = [_by_vector(same, gates) for same in zip(*directions, strict=True)]
        input_bias, bias = biases or [of_state.new_zeros(len(of_state))] * 2
        self.directions, self.gates, self.units = len(directions), gates, of_state.shape[1]
        self.projection = ConvolutionWeights(of_input.unsqueeze(2), input_bias.flatten(), pointwise(1))
        panel = library.panel_channels() if gates == _GATES["lstm"] else gates * library.lanes()
        self.weights = of_state.unflatten(0, (-1, panel)).transpose(1, 2).contiguous()
        self.bias = bias.flatten()


class RecurrentWeights(Weights):
    """The weights of every layer, from the flat list that torch takes."""

    def __init__(self, tensors: Sequence[torch.Tensor], gates: int, has_biases: bool, bidirectional: bool) -> None:
        super().__init__()
        each, directions = 4 if has_biases else 2, 1 + bidirectional
        own = [[tensor.detach() for tensor in tensors[at : at + each]] for at in range(0, len(tensors), each)]
        self.layers = [_Layer(own[at : at + directions], gates) for at in range(0, len(own), directions)]
        self.nbytes = sum(found.projection.nbytes + found.weights.nbytes for found in self.layers)


def _swapped(x: Strided) -> Strided:
    return x.with_axes([x.axes[1], x.axes[0], x.axes[2]])


def _add_layer(builder: Builder, weights: _Layer, x: Strided, states: Sequence[Strided]) -> Strided:
    """Add one layer, and return its result. The first axis of each tensor counts the sequences."""
    projected = products.linear(builder, weights.projection, Computed(x)).numbers
    gates, hidden, cells = operands = broadcasting.aligned(builder, [projected, states[0], states[-1]], 1)
    out = strided.allocate([*gates.axes[:2], *strided.axes_of([weights.directions * weights.units], [1])])

    def arguments(work: WorkSize) -> Arguments:
        builder.scratch = max(builder.scratch, 2 * abi.RECURRENT_ROWS * round_up(weights.units, library.lanes()))
        return "al_recurrence", abi.Recurrence(
            gates.shape[0] // (builder.batch or 1), weights.directions, weights.gates, weights.units,
            builder.address(weights.weights), builder.address(weights.bias),
            *[attention.matrices(builder, tensor) for tensor in (out, *operands)],
        )  # fmt: skip

    builder.calls.append(KernelCall((out.buffer, gates.buffer, hidden.buffer, cells.buffer), arguments))
    return out


def recur(
    builder: Builder, weights: RecurrentWeights, x: Strided, states: Sequence[Strided], batch_first: bool
) -> Strided:
    """Add every layer, from the hidden state and any cells as torch takes them. Returns the last layer's output."""
    x, first = x if batch_first else _swapped(x), weights.layers[0]
    wanted = len(weights.layers) * first.directions, x.shape[0], first.units
    if x.shape[2] != first.projection.inputs or any(state.shape != wanted for state in states):
        raise Declined("torch refuses it")
    for index, own in enumerate(weights.layers):
        rows = [strided.narrowed(state, 0, index * own.directions, own.directions) for state in states]
        if None in rows:
            raise Declined("its state mixes the images")
        x = _add_layer(builder, own, x, [_swapped(row) for row in rows if row is not None])
    return x if batch_first else _swapped(x)


def _find(graph: GraphView, node: fx.Node) -> Match | None:
    if graph.training or kind(node) not in _GATES or node.kwargs or len(node.args) != len(_Settings._fields):
        return None
    settings, users = _Settings(*node.args), list(node.users)  # type: ignore[arg-type]
    if not isinstance(settings.has_biases, bool) or settings.train or graph.is_fixed(settings.input):
        return None  # a packed sequence has other arguments
    if len(settings.weights) != settings.layers * (1 + settings.bidirectional) * (4 if settings.has_biases else 2):
        return None
    if len(users) != 1 or users[0].target is not operator.getitem or users[0].args[1] != 0:
        return None
    if any(map(graph.is_fixed, values_in(settings.state))):
        return None
    if not all(map(graph.is_constant, settings.weights)) or graph.follow([node]) is None:
        return None
    return Match((node, users[0]), users[0], detail=settings)


def _build(site: Site) -> layer.NativeLayer:
    settings, gates = site.detail, _GATES[kind(site.nodes[0])]
    order = channels_last(3) if site.is_image else (1, 0, 2) if settings.batch_first else (0, 1, 2)

    places = [site.inputs.index(node) for node in (settings.input, *values_in(settings.state))]

    def plan(builder: Builder, weights: RecurrentWeights, *inputs: Any) -> Computed:
        x, *states = [builder.numbers(inputs[place]) for place in places]
        return Computed(recur(builder, weights, x, states, settings.batch_first), order)

    def derive(*tensors: torch.Tensor) -> RecurrentWeights:
        return RecurrentWeights(tensors, gates, settings.has_biases, settings.bidirectional)

    return layer.NativeLayer(site, plan, site.derived(derive, settings.weights))


def add_entries() -> None:
    """Register this file's implementation."""
    layer.add(
        "native_recurrence",
        Pattern("LSTM or GRU, without its final state", _find),
        _build,
        "A recurrent layer with packed weights, which reads and writes its sequences where they lie.",
    )
