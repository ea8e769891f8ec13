"""Cut one module call out of the recorded graph, as a Program that stands on its own."""

from __future__ import annotations

import dataclasses
import operator
import re
from collections import Counter
from typing import Any

from torch import fx

from autolayout.capture.frames import Frame
from autolayout.capture.interruptions.nodes import Interruption
from autolayout.capture.program import (
    Call,
    Conditions,
    NodeInfo,
    Program,
    Ref,
    Row,
    expect,
    info,
    map_values,
    name_function,
    tensor_meta,
    values_in,
)


class NotSelfContained(Exception):
    """The call depends on something that its own graph could not reach."""


def _is_bookkeeping(node: fx.Node) -> bool:
    """Return whether a node only computes a number, even as a 0-d tensor, or picks an item. It can go if unused."""
    is_number = type(info(node).value) in (int, float, bool, str) and not info(node).opaque
    return is_number or node.target is operator.getitem or "is_scalar" in node.meta


class _Extractor:
    def __init__(self, frame: Frame, aliases: dict[int, list[str]]) -> None:
        self.frame, self.aliases = frame, aliases
        self.prefix = f"{frame.path}." if frame.path else ""
        self.rows: list[Row] = []
        self.names: dict[fx.Node, str] = {}
        self.attributes: dict[tuple, str] = {}
        self.counts: Counter[str] = Counter()
        self.inputs: set[int] = set()

    def add(self, stem: str, op: str, target: Any, args: tuple, kwargs: dict, meta: NodeInfo) -> str:
        # Always numbered, so that fx never renames a node that would shadow a builtin or a keyword.
        stem = re.sub(r"\W+", "_", stem, flags=re.ASCII).strip("_0123456789").lower() or "value"
        self.counts[stem] += 1
        self.rows.append(Row(f"{stem}_{self.counts[stem]}", op, target, args, kwargs, meta))
        return self.rows[-1].name

    def relative(self, paths: list[str]) -> str:
        for path in paths:
            if path.startswith(self.prefix):
                return path[len(self.prefix) :]
        raise NotSelfContained(f"uses {paths[0]!r}, which is outside it")

    def relative_module(self, path: str) -> str:
        paths = next(paths for paths in self.aliases.values() if path in paths)
        return "" if self.frame.path in paths else self.relative(paths)

    def attribute(self, node: fx.Node) -> str:
        if node.meta["tensor"] in self.inputs:
            raise NotSelfContained("is passed one of the model's own tensors")
        paths = node.meta["paths"]
        name = self.relative([path[0] for path in paths])
        path = (name, *next(path[1:] for path in paths if path[0] == self.prefix + name))
        if path not in self.attributes:
            meta = [NodeInfo(None, self.frame.path)] * (len(path) - 1) + [info(node)]
            last = self.add(name.rpartition(".")[2], "get_attr", name, (), {}, meta[0])
            for key, item in zip(path[1:], meta[1:], strict=True):
                item = dataclasses.replace(item, aliases=(0,))
                last = self.add("item", "call_function", name_function(operator.getitem), (Ref(last), key), {}, item)
            self.attributes[path] = last
        return self.attributes[path]

    def reference(self, value: Any) -> Any:
        if not isinstance(value, fx.Node):
            return value
        if value not in self.names:
            if value.op != "get_attr":
                raise NotSelfContained("uses a value that is not among its arguments")
            self.names[value] = self.attribute(value)
        return Ref(self.names[value])

    def placeholders(self) -> None:
        frame, fixed = self.frame, []
        for leaf in frame.leaves:
            value = info(leaf).value if isinstance(leaf, fx.Node) else leaf
            name = self.add("x", "placeholder", f"x_{self.counts['x'] + 1}", (), {}, NodeInfo(value, frame.path))
            if not isinstance(leaf, fx.Node):
                fixed.append((Ref(name), value))
            elif leaf in self.names:  # one number, passed twice
                fixed.append((Ref(name), Ref(self.names[leaf])))
            else:
                self.names[leaf] = name
                self.inputs.add(leaf.meta.get("tensor", 0))
        for pair in fixed:
            where = f"an argument of {type(frame.module).__name__}"
            self.add("expect", "call_function", name_function(expect), (*pair, where), {}, NodeInfo(None, frame.path))

    def body(self) -> None:
        frame = self.frame
        needed = {value for value in values_in(frame.output) if isinstance(value, fx.Node)}
        kept = []
        for node in reversed(frame.nodes + frame.builders):
            if node in needed or not _is_bookkeeping(node):
                kept.append(node)
                needed.update(node.all_input_nodes)
        for node in reversed(kept):
            args, kwargs = map_values((node.args, node.kwargs), self.reference)
            target = node.target
            if isinstance(target, Interruption):
                target = target.moved(self.relative_module)
            elif node.op == "call_function":
                target = name_function(target)
            elif node.op == "call_module":
                target = self.relative(self.aliases[node.meta["module"]])
            self.names[node] = self.add(node.name, node.op, target, args, kwargs, info(node))
        self.add(
            "output", "output", "output", (map_values(frame.output, self.reference),), {}, NodeInfo(None, frame.path)
        )

    def calls(self, frame: Frame) -> list[Call]:
        found = []
        for child in frame.children:
            if not child.inlined:
                continue
            inside = any(path.startswith(self.prefix) for path in self.aliases[id(child.module)])
            simple = (
                len(child.arguments or ()) == len(child.leaves) == 1
                and tensor_meta(child.leaves[0])
                and tensor_meta(child.output)
            )
            if inside and simple and child.leaves[0] in self.names and child.output in child.nodes:
                nodes = tuple(self.names[node] for node in child.nodes if node in self.names)
                path = self.relative(self.aliases[id(child.module)])
                found.append(Call(path, self.names[child.leaves[0]], self.names[child.output], nodes))
            found += self.calls(child)
        return found


def extract(frame: Frame, aliases: dict[int, list[str]], conditions: Conditions) -> tuple[Program, dict[str, str]]:
    """Return the call's Program, and for each of its nodes the name it had in the recording."""
    extractor = _Extractor(frame, aliases)
    extractor.placeholders()
    extractor.body()
    calls = extractor.calls(frame)
    calls += [
        Call(row.target, row.args[0].name, row.name, (row.name,))
        for row in extractor.rows
        if row.op == "call_module" and len(row.args) == 1 and isinstance(row.args[0], Ref) and not row.kwargs
    ]
    origins = {name: node.name for node, name in extractor.names.items() if node.op not in ("get_attr", "placeholder")}
    return Program(frame.path, tuple(extractor.rows), tuple(calls), conditions, frame.method), origins
