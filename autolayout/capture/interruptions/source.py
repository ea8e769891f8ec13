"""Find the syntax tree of a live function, and compile changed trees into functions with the same surroundings."""

from __future__ import annotations
import __future__

import ast
import functools
import linecache
import sys
from collections.abc import Iterator, Sequence
from types import CodeType, FunctionType

from autolayout.guards.sources import digest

Definition = ast.FunctionDef | ast.Lambda


@functools.lru_cache(maxsize=16)
def _definitions(text: str) -> dict[tuple[int, str], list[Definition]]:
    """Return the functions in a file, by their first line and their name."""
    found: dict[tuple[int, str], list[Definition]] = {}
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.FunctionDef):
            first_line = node.decorator_list[0].lineno if node.decorator_list else node.lineno
            found.setdefault((first_line, node.name), []).append(node)
        elif isinstance(node, ast.Lambda):
            found.setdefault((node.lineno, "<lambda>"), []).append(node)
    return found


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    for value in code.co_consts:
        if isinstance(value, CodeType):
            yield value
            yield from _codes_in(value)


@functools.lru_cache(maxsize=16)
def _digests(text: str, filename: str, by_pytest: bool, by_statement: bool) -> set[tuple[int, str]]:
    """Return the first line and the digest of each function that compiling a file gives."""
    tree = ast.parse(text)
    if by_pytest:
        sys.modules["_pytest.assertion.rewrite"].rewrite_asserts(tree, text.encode())
    trees = [ast.Module([statement], []) for statement in tree.body] if by_statement else [tree]
    codes = [compile(part, filename, "exec", dont_inherit=True) for part in trees]
    return {(inner.co_firstlineno, digest(inner)) for code in codes for inner in _codes_in(code)}


def _text(function: FunctionType) -> str:
    return "".join(linecache.getlines(function.__code__.co_filename, function.__globals__))


def unverified_definition(function: FunctionType) -> Definition | None:
    """Return what a function's file now holds in its place, or None. The tree is shared, so do not change it."""
    code = function.__code__
    try:
        nodes = _definitions(_text(function)).get((code.co_firstlineno, code.co_name), [])
    except (SyntaxError, ValueError):
        return None
    positional = code.co_varnames[: code.co_argcount]
    nodes = [node for node in nodes if tuple(a.arg for a in (*node.args.posonlyargs, *node.args.args)) == positional]
    return nodes[0] if len(nodes) == 1 else None


def _has_private_name(node: ast.AST) -> bool:
    """Return whether code uses a name such as ``__x``, which Python changes inside a class."""
    names = [getattr(inner, "attr", getattr(inner, "id", "")) for inner in ast.walk(node)]
    return any(name.startswith("__") and not name.endswith("__") for name in names)


@functools.lru_cache(maxsize=1024)
def _verified(text: str, filename: str, code: CodeType, node: Definition, by_pytest: bool) -> bool:
    try:
        # A notebook compiles each statement of a cell apart, which can give other instructions.
        compiled = (_digests(text, filename, by_pytest, by_statement) for by_statement in (False, True))
        return any((code.co_firstlineno, digest(code)) in found for found in compiled) and not _has_private_name(node)
    except SyntaxError:
        return False


def definition(function: FunctionType) -> Definition | None:
    """Return a function's syntax tree, or None unless its file still compiles to the code that it runs."""
    code, node = function.__code__, unverified_definition(function)
    by_pytest = "@pytest_ar" in function.__globals__
    return node if node and _verified(_text(function), code.co_filename, code, node, by_pytest) else None


def compile_like(code: CodeType, arguments: ast.arguments, body: Sequence[ast.stmt]) -> CodeType:
    """Return the code of a function that has another's name, file and closure variables."""
    outer: ast.FunctionDef = ast.parse(f"def outer({', '.join(code.co_freevars)}):\n def _(): pass").body[0]  # type: ignore[assignment]
    inner: ast.FunctionDef = outer.body[0]  # type: ignore[assignment]
    inner.name, inner.args, inner.body = "_autolayout_function", arguments, list(body)
    inner.lineno = inner.end_lineno = code.co_firstlineno
    flags = code.co_flags & __future__.annotations.compiler_flag
    module = compile(ast.fix_missing_locations(ast.Module([outer], [])), code.co_filename, "exec", flags, True)
    return next(found for found in _codes_in(module) if found.co_name == inner.name).replace(co_name=code.co_name)


def function_like(function: FunctionType, code: CodeType) -> FunctionType:
    """Return a function that runs some code with another's globals and closure."""
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    return FunctionType(code, function.__globals__, function.__name__, None, tuple(map(cells.get, code.co_freevars)))  # type: ignore[arg-type]
