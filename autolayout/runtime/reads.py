"""What the Python code of one traced call loaded: the question that a description of state answers."""

from __future__ import annotations

import functools
import hashlib
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

# A chain is a run of loads such as ``config.sizes["neck"]``. It starts with a GLOBAL, CELL or IMPORT step, and goes
# on with ATTRIBUTE and ITEM steps. Each step is one of these words and a name or key.
Chain = tuple[tuple[str, Any], ...]
GLOBAL, CELL, IMPORT, ATTRIBUTE, ITEM = "global", "cell", "import", "attribute", "item"

# The kinds of Read, beside ATTRIBUTE.
CODE = "code"  # a function ran, and maybe loaded a chain
ENVIRONMENT = "environment"  # an environment variable was looked up
WHOLE = "whole"  # every attribute of a class's instances was read, as vars() does
FEATURE = "feature"  # one of those below

EVERY_CLASS = "*"
COMPARES_IDENTITY = "compares identity"
COMPARES_OBJECTS = "compares two objects that are not constants"
MAKES_TEXT = "turns objects into text"
ASKS_TENSORS = "asks tensors for Python attributes"
CALLS_ITSELF = "calls its own module"


def names(text: str) -> frozenset[str]:
    """Return the words of a text, for tables of names."""
    return frozenset(text.split())


class Read(NamedTuple):
    """One fact about what a call loaded. For CODE, ``key`` is the code's digest."""

    kind: str
    key: str
    chain: Chain = ()


@dataclass
class Reads:
    """The Reads of one call, by kind."""

    names: set[str] = field(default_factory=set)
    chains: dict[str, set[Chain]] = field(default_factory=dict)  # by the digest of each code object that ran
    environment: set[str] = field(default_factory=set)
    whole: set[str] = field(default_factory=set)
    features: set[str] = field(default_factory=set)

    def add(self, read: Read) -> None:
        """Take in one Read."""
        if read.kind == CODE:
            chains = self.chains.setdefault(read.key, set())
            if read.chain:
                chains.add(read.chain)
        else:
            sets = {ATTRIBUTE: self.names, ENVIRONMENT: self.environment, WHOLE: self.whole, FEATURE: self.features}
            sets[read.kind].add(read.key)


def _constant(value: Any) -> object:
    if isinstance(value, CodeType):
        return digest(value)
    return sorted(map(repr, value)) if isinstance(value, frozenset) else value


@functools.lru_cache(maxsize=8192)
def digest(code: CodeType) -> str:
    """Return a name for what a code object does, which is the same in every process of one Python version."""
    signature = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags, code.co_varnames
    body = code.co_names, code.co_freevars, [_constant(value) for value in code.co_consts]
    handlers = getattr(code, "co_exceptiontable", b"")
    return hashlib.sha1(code.co_code + handlers + repr((signature, body)).encode()).hexdigest()[:16]


@functools.lru_cache(maxsize=8192)
def digests_within(code: CodeType) -> tuple[str, ...]:
    """Return the digest of a code object, then those of the functions and comprehensions written inside it."""
    inner = [value for value in code.co_consts if isinstance(value, CodeType)]
    return digest(code), *(name for value in inner for name in digests_within(value))
