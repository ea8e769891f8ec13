"""Open the pickles of optimized models that earlier releases stored, in formats 1 and 2.

Those hold the user's model with autolayout's own objects among its attributes, and name modules that no longer exist.
An import hook supplies those modules, with placeholders for their classes. Once the model is whole, the placeholders
are taken out of it, and it is loaded as a current pickle with the same options and report would be.
"""

from __future__ import annotations

import functools
import importlib
import importlib.machinery
import io
import json
import pickle
import sys
import types
from typing import Any

_OLD_MODULES = {f"autolayout.rewrite.{name}" for name in ("module", "dispatch", "refusal", "storage")}


class _Placeholder:
    """Takes the place of an old object, and only keeps its state."""

    def __init__(self, *args: Any) -> None:
        self.state: Any = {}

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __reduce__(self) -> tuple:
        return type(None), ()


class _Dispatcher(_Placeholder):
    """An old stand-in for a method. It is only ever called in a submodule that was pickled without its model."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self.state["module"]
        if _dispatchers_in(module):
            _migrate(module, None, [])
        method = self.state.get("method", "forward")
        if any(getattr(value, "state", None) is self.state for value in vars(module).values()):  # a wrapper saved it
            return (self.state["own_forward"] or getattr(module.__class__, method).__get__(module))(*args, **kwargs)
        return getattr(module, method)(*args, **kwargs)

    def replicate(self) -> Any:
        _migrate(self.state["module"], None, [])
        return self.state["module"]._replicate_for_data_parallel()

    def __reduce__(self) -> tuple:
        return getattr, (self.state["module"], self.state.get("method", "forward"))


class _VariantReader(pickle.Unpickler):
    """Reads an old graph with its options, without importing anything that it names."""

    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(module, name) if module == "builtins" else _Placeholder


def _variants(stored: _Placeholder) -> list[dict[str, Any]]:
    return [_VariantReader(io.BytesIO(blob)).load().state for blob in stored.state["variants"]]


def _dispatchers_in(module: Any) -> list[_Dispatcher]:
    state = vars(module)
    found = [getattr(state.get("_replicate_for_data_parallel"), "__self__", None)]
    if isinstance(table := state.get("_autolayout_dispatchers"), _Placeholder):
        found = list(table.state[1]["by_method"].values())
    return [dispatcher for dispatcher in found if isinstance(dispatcher, _Dispatcher)]


def _take_out(module: Any) -> list[dict[str, Any]]:
    """Remove the old objects from one module, and return its graphs."""
    state, variants = vars(module), []
    for dispatcher in _dispatchers_in(module):
        method, own = dispatcher.state.get("method", "forward"), dispatcher.state["own_forward"]
        if state.get(method) is dispatcher and own is None:
            del state[method]
        elif state.get(method) is dispatcher:
            state[method] = own
        state.pop("_replicate_for_data_parallel", None)
        variants += _variants(dispatcher.state["variants"])
    for name in ("_autolayout", "_autolayout_dispatchers", "_autolayout_outline"):
        state.pop(name, None)
    return variants


def _migrate(model: Any, attachment: _Placeholder | None, variants: list[dict[str, Any]]) -> Any:
    """Make a model whose state is whole a current optimized one, in place."""
    paths = {path for path, _ in model.named_modules(remove_duplicate=False)}
    variants = variants + [variant for module in model.modules() for variant in _take_out(module)]
    first = variants[0] if variants else {}
    # exclude= covers all that lies inside a module, so it cannot name the parents of what only= selected.
    untouchable = paths & first.get("untouchable", set())
    mixed = {path for path in untouchable for other in paths - untouchable if not path or other.startswith(f"{path}.")}
    options = {
        "cache_weights": first.get("cache_weights", True),
        "exclude": sorted(untouchable - mixed) or None,
        "inplace": True,
    }
    report = attachment and attachment.state["report"]
    stored = {
        "format": 2,
        "options": options,
        "methods": sorted({variant["program"].state.get("method", "forward") for variant in variants}),
        "reports": [json.dumps(report.data)] if report else [],
    }
    return importlib.import_module("autolayout.pipeline.models").load(model, stored, same_object=True)


def _fill(base: type, model: Any, state: dict[str, Any]) -> None:
    del vars(model)["__setstate__"]
    attachment = state.get("_autolayout")
    base.__setstate__(model, state)  # type: ignore[attr-defined]
    _migrate(model, attachment, [])


def _blank(base: type) -> Any:
    model: Any = object.__new__(base)
    vars(model)["__setstate__"] = functools.partial(_fill, base, model)  # pickle looks it up on the instance
    return model


def _restore(model: Any, name: str, stored: _Placeholder, attachment: _Placeholder) -> Any:
    if type(model).__qualname__.startswith("GraphModule.__new__"):
        type(model).__name__ = name  # which torch does not keep, and the plan's fingerprint includes
    return _migrate(model, attachment, _variants(stored))


class _OldModules:
    """The import hook. It is asked only for modules that do not exist."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        return importlib.machinery.ModuleSpec(name, self) if name in _OLD_MODULES else None  # type: ignore[arg-type]

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> None:
        return None

    def exec_module(self, module: types.ModuleType) -> None:
        vars(module).update(dict.fromkeys(("Attachment", "FallbackLog", "Stored", "_Table"), _Placeholder))
        vars(module).update(Dispatcher=_Dispatcher, blank=_blank, restore=_restore)


def install() -> None:
    """Let pickle find the old modules from now on."""
    sys.meta_path.append(_OldModules())
