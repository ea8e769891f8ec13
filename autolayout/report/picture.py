"""Lay out a plan's graph: boxes in run order, wrapped like text, with arcs for the edges that skip ahead."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass
from itertools import groupby

from autolayout.report import summary, wording
from autolayout.report.schema import Record

MAX_BOXES = 48
COLOURS = 6
_COLUMNS = 8
_LABEL = 14  # characters that fit a box
_WIDTH, _HEIGHT = 116, 50
_GAP, _HEADROOM, _MARGIN = 24, 34, 22
_PAGE = 2 * _MARGIN + _COLUMNS * (_WIDTH + _GAP) - _GAP


@dataclass(frozen=True)
class Box:
    """A layer, or several that were folded together."""

    x: int
    y: int
    label: str
    caption: str
    tooltip: str
    colour: str
    stripes: list[tuple[float, float, str]]  # (offset, width, colour): the regions of the layers inside, in order
    transposes: int


@dataclass(frozen=True)
class Marker:
    """The conversions at one place in the picture."""

    x: int
    y: int
    count: int
    tooltip: str


@dataclass(frozen=True)
class Picture:
    """Everything that the template needs to draw one graph."""

    height: int
    boxes: list[Box]
    edges: list[str]  # SVG paths
    markers: list[Marker]
    folded: bool
    width: int = _PAGE
    box_width: int = _WIDTH
    box_height: int = _HEIGHT


def colour(region: int | None) -> str:
    """Return the CSS class of a region."""
    return "plain" if region is None else f"r{(region - 1) % COLOURS}"


def draw(layers: list[Record], conversions: list[Record]) -> Picture:
    """Return the picture of one call's layers, folded by module into at most MAX_BOXES boxes."""
    groups = _fold(layers)
    home = {layer["id"]: index for index, group in enumerate(groups) for layer in group}
    links = {(home[source], home[layer["id"]]) for layer in layers for source in layer["inputs"] if source in home}
    return Picture(
        height=math.ceil(len(groups) / _COLUMNS) * (_HEIGHT + _HEADROOM) + 8,
        boxes=[_box(index, group) for index, group in enumerate(groups)],
        edges=[_edge(start, end) for start, end in sorted(links) if start < end],
        markers=_markers(conversions, home),
        folded=len(groups) < len(layers),
    )


def _fold(layers: list[Record]) -> list[list[Record]]:
    """Group neighbours by the longest module prefix that fits. Flat models are cut into equal parts."""
    finer = [[layer] for layer in layers]
    depth = max((layer["module"].count(".") + 1 for layer in layers), default=0)
    while len(finer) > MAX_BOXES and depth:
        coarser = _by_prefix(layers, depth)
        if len(coarser) < _COLUMNS:
            break
        finer, depth = coarser, depth - 1
    size = math.ceil(len(finer) / MAX_BOXES) or 1
    return [[layer for group in finer[at : at + size] for layer in group] for at in range(0, len(finer), size)]


def _by_prefix(layers: list[Record], depth: int) -> list[list[Record]]:
    return [list(run) for _, run in groupby(layers, lambda layer: layer["module"].split(".")[:depth])]


def _corner(index: int) -> tuple[int, int]:
    row, column = divmod(index, _COLUMNS)
    return _MARGIN + column * (_WIDTH + _GAP), _HEADROOM + row * (_HEIGHT + _HEADROOM)


def _name(group: list[Record]) -> str:
    """Return the path that a group's modules share, or failing that its first and last module."""
    paths = [layer["module"].split(".") for layer in group]
    shared = []
    for parts in zip(*paths, strict=False):
        if len(set(parts)) > 1:
            break
        shared.append(parts[0])
    if shared:
        return wording.module(".".join(shared))
    return f"{wording.module(paths[0][0])} to {wording.module(paths[-1][0])}"


def _box(index: int, group: list[Record]) -> Box:
    name = _name(group)
    caption = "+".join(group[0]["ops"]) if len(group) == 1 else wording.plural(len(group), "layer")
    colours = [colour(layer["region"]) for layer in group]
    stripes, offset = [], 0.0
    for shade, run in groupby(colours):
        width = len(list(run)) * (_WIDTH - 16) / len(group)
        if shade != "plain":
            stripes.append((round(8 + offset, 1), round(width, 1), shade))
        offset += width
    transposes = sum(layer["transposes"]["count"] for layer in group if layer["transposes"])
    layouts = ", ".join(f"{count} {layout}" for layout, count in Counter(layer["layout"] for layer in group).items())
    tooltip = f"{name}: {caption} ({layouts})"
    if transposes:
        tooltip += f"; {wording.plural(transposes, 'transpose')} in the original"
    label = wording.printable(name)
    if len(label) > _LABEL:
        label = "…" + label[1 - _LABEL :].lstrip(".")  # the end of a path is what tells neighbours apart
    caption = wording.shorten(wording.printable(caption).replace("batch_norm", "bn"), _LABEL + 2)
    return Box(*_corner(index), label, caption, tooltip, Counter(colours).most_common(1)[0][0], stripes, transposes)


def _edge(start: int, end: int) -> str:
    """Return the SVG path between two boxes.

    One that skips ahead to another row leaves by the right margin and comes back by the left.
    """
    (x1, y1), (x2, y2) = _corner(start), _corner(end)
    if end == start + 1:
        middle = _HEIGHT // 2
        if y1 == y2:
            return f"M{x1 + _WIDTH} {y1 + middle}H{x2}"
        turn = y1 + _HEIGHT + 5
        return (
            f"M{x1 + _WIDTH} {y1 + middle}h8q6 0 6 6V{turn - 6}q0 6-6 6H{x2 - 8}q-6 0-6 6V{y2 + middle - 6}q0 6 6 6h8"
        )
    x1, x2 = x1 + _WIDTH - 34, x2 + 22
    rise = min(8 + 2 * (end - start), _HEADROOM - 10)
    leave, arrive = f"M{x1} {y1}v{6 - rise}q0-6 6-6", f"H{x2 - 6}q6 0 6 6V{y2}"
    return leave + arrive if y1 == y2 else f"{leave}H{_PAGE}M0 {y2 - rise}{arrive}"


def _markers(conversions: list[Record], home: dict[str, int]) -> list[Marker]:
    """Return the markers. A conversion is drawn before its consumer or, at the graph's output, after its producer."""
    places: dict[tuple[int, int], list[Record]] = {}
    for conversion in conversions:
        consumer, producer = home.get(conversion["consumer"]), home.get(conversion["producer"])
        if consumer is not None and consumer == producer:
            x, y = _corner(consumer)
            place = x + _WIDTH // 2, y + _HEIGHT + 1
        elif consumer is not None:
            x, y = _corner(consumer)
            place = x - _GAP // 2, y + _HEIGHT // 2
        elif producer is not None:
            x, y = _corner(producer)
            place = x + _WIDTH + _GAP // 2, y + _HEIGHT // 2
        else:
            continue
        places.setdefault(place, []).append(conversion)
    return [
        Marker(x, y, len(here), wording.shorten("; ".join(map(summary.describe_conversion, here)), 300))
        for (x, y), here in places.items()
    ]
