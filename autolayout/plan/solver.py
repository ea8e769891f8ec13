"""The cheapest assignment of two layouts, as one minimum cut."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import networkx as nx

from autolayout.plan.records import Value

_ORIGINAL, _CHANNELS_LAST = ("terminal", 0), ("terminal", 1)


def _capacity(time_us: float) -> int:
    return round(time_us * 1000)  # floats make the flow inexact, and the cut with it


def solve(costs: Mapping[str, tuple[float | None, float | None]], values: Sequence[Value]) -> set[str]:
    """The layers to run channels_last. ``costs`` holds each layer's two costs, None for a forbidden layout.

    A conversion is charged once, however many consumers share it. Of equally cheap plans, the smallest wins.
    """
    free = {name for name, (_, fast) in costs.items() if fast is not None}
    network: nx.DiGraph = nx.DiGraph()
    network.add_nodes_from([_ORIGINAL, _CHANNELS_LAST])

    def link(start: object, end: object, time_us: float | None) -> None:
        network.add_edge(start, end, **({} if time_us is None else {"capacity": _capacity(time_us)}))

    for name, (slow, fast) in costs.items():
        if fast is None:
            continue
        if slow is None or slow > fast:
            link(name, _CHANNELS_LAST, None if slow is None else slow - fast)
        elif fast > slow:
            link(_ORIGINAL, name, fast - slow)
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
