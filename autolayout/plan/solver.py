"""The cheapest assignment of two layouts, as one minimum cut."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from autolayout.plan.records import Value

_ORIGINAL, _CHANNELS_LAST = ("terminal", 0), ("terminal", 1)
Costs = tuple[float | None, float | None]  # of a layer, in the original layout and in channels_last; None forbids one


def _capacity(time_us: float) -> int:
    return round(time_us * 1000)  # floats make the flow inexact, and the cut with it


def solve(costs: Mapping[str, Costs], values: Sequence[Value]) -> set[str]:
    """Return the layers to run in channels_last, given each layer's costs and the tensors between them.

    A conversion is charged once, however many consumers share it. Of equally cheap plans, the smallest wins.
    """
    import networkx as nx  # which is slow, and a program that is never planned does not need

    free = {name for name, (_, converted) in costs.items() if converted is not None}
    network: nx.DiGraph = nx.DiGraph()
    network.add_nodes_from([_ORIGINAL, _CHANNELS_LAST])

    def link(start: object, end: object, time_us: float | None) -> None:
        network.add_edge(start, end)  # without a capacity it cannot be cut
        if time_us is not None:
            network.edges[start, end]["capacity"] = _capacity(time_us)

    for name, (original, converted) in costs.items():
        if converted is None:
            continue
        if original is None:
            link(name, _CHANNELS_LAST, None)
        elif original > converted:
            link(name, _CHANNELS_LAST, original - converted)
        elif converted > original:
            link(_ORIGINAL, name, converted - original)
    for index, value in enumerate(values):
        producer = value.producer if value.producer in free else _ORIGINAL
        consumers = dict.fromkeys(name if name in free else _ORIGINAL for name in value.consumers)
        # A helper vertex joins the consumers' side as soon as one of them needs the conversion.
        for consumer in consumers:
            if consumer is not _ORIGINAL:
                link(producer, ("enter", index), value.enter_us)
                link(("enter", index), consumer, None)
            if producer is not _ORIGINAL:
                link(consumer, ("leave", index), None)
                link(("leave", index), producer, value.leave_us)
    _, (_, chosen) = nx.minimum_cut(network, _ORIGINAL, _CHANNELS_LAST, flow_func=nx.flow.boykov_kolmogorov)
    return free & chosen
