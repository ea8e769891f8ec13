"""Which values share memory, and which writes can be seen through another name."""

from __future__ import annotations

from dataclasses import dataclass, field

from torch import fx

from autolayout.capture.operators import names, op_name
from autolayout.capture.program import TensorMeta, info, values_in

# Whether these return a view or a copy depends on the strides of their input.
MAY_ALIAS = names("reshape reshape_as flatten ravel contiguous to type_as float einsum")


def holds_tensors(node: fx.Node) -> bool:
    return node.op == "get_attr" or any(isinstance(value, TensorMeta) for value in values_in(info(node).value))


@dataclass(eq=False)
class Group:
    """Values that may share memory."""

    members: list[fx.Node]
    last_use: int
    external: bool = False  # code outside the graph can reach it
    fragile: bool = False  # a change of strides could change who shares memory with whom
    shared_write: bool = False  # written while more than one name could see it
    writes: list[int] = field(default_factory=list)  # positions in the graph
    writers: list[fx.Node] = field(default_factory=list)


@dataclass(frozen=True)
class Aliasing:
    position: dict[fx.Node, int]
    group: dict[fx.Node, Group]
    external_writers: set[fx.Node]


def _merge(groups: dict[fx.Node, Group], into: Group, other: Group) -> None:
    if into is other:
        return
    into.members += other.members
    into.writes += other.writes
    into.writers += other.writers
    into.last_use = max(into.last_use, other.last_use)
    into.external |= other.external
    into.fragile |= other.fragile
    into.shared_write |= other.shared_write
    groups.update(dict.fromkeys(other.members, into))


def analyse(graph: fx.Graph) -> Aliasing:
    """Group a graph's values. A write that no other name can see counts as making a new value."""
    position = {node: index for index, node in enumerate(graph.nodes)}
    groups: dict[fx.Node, Group] = {}
    external_writers = set()
    for node, index in position.items():
        meta, inputs = info(node), node.all_input_nodes
        tensors = [value for value in inputs if value in groups]
        escapes = meta.opaque or meta.hands_out or node.op == "output"
        renewed = False
        # Untraced code may write to anything that it is given.
        for target in tensors if meta.opaque else [inputs[i] for i in meta.writes]:
            group = groups[target]
            group.writes.append(index)
            if group.external and not meta.opaque:
                external_writers.add(node)
            if group.external or group.fragile or group.last_use > index:
                group.shared_write |= not (meta.opaque and target.op == "get_attr" and not meta.writes)
                group.writers.append(node)
            else:
                renewed = meta.in_place
        if meta.opaque and meta.writes:
            external_writers.add(node)
        if escapes:
            # Whoever receives two aliases, or an alias of something of theirs, may write to one and read the other.
            seen: set[Group] = set()
            for value in tensors:
                is_second = groups[value] in seen or groups[value].external
                is_only_name = meta.hands_out and len(groups[value].members) == 1
                groups[value].shared_write |= value.op != "get_attr" and is_second and not is_only_name
                seen.add(groups[value])
            for group in seen:
                group.external = True
        if not holds_tensors(node):
            continue
        last_use = max((position[user] for user in node.users), default=index)
        groups[node] = Group([node], last_use, external=meta.opaque or node.op in ("placeholder", "get_attr"))
        groups[node].fragile = op_name(node) in MAY_ALIAS
        sources = [] if renewed else [inputs[i] for i in meta.aliases] + tensors[: groups[node].fragile]
        for source in sources:
            _merge(groups, groups[source], groups[node])
    return Aliasing(position, groups, external_writers)
