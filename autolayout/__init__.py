"""Find the layout transposes in a PyTorch model and return a faster drop-in replacement."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from autolayout import migration

if TYPE_CHECKING:
    from autolayout.api import fallbacks, optimize, profile, report_of
    from autolayout.core.layout import apply_channels_last
    from autolayout.errors import FallbackWarning
    from autolayout.implementations import register, registered, unregister
    from autolayout.layers.implementation import Match, Pattern
    from autolayout.report import Report
    from autolayout.rewrite.coverage import coverage
    from autolayout.rewrite.optimized import unwrap
    from autolayout.sandbox.calls import record

__version__ = "0.2.0"
__all__ = [
    "FallbackWarning",
    "Match",
    "Pattern",
    "Report",
    "apply_channels_last",
    "coverage",
    "fallbacks",
    "optimize",
    "profile",
    "record",
    "register",
    "registered",
    "report_of",
    "unregister",
    "unwrap",
]

# Loaded on first use, so that reading reports and traces does not import torch.
_HOMES = {
    "FallbackWarning": "errors",
    "Match": "layers.implementation",
    "Pattern": "layers.implementation",
    "Report": "report",
    "apply_channels_last": "core.layout",
    "coverage": "rewrite.coverage",
    "fallbacks": "api",
    "optimize": "api",
    "profile": "api",
    "record": "sandbox.calls",
    "register": "implementations",
    "registered": "implementations",
    "report_of": "api",
    "unregister": "implementations",
    "unwrap": "rewrite.optimized",
}

migration.install()


def _load(model: Any, stored: dict[str, Any]) -> Any:
    """Make an unpickled model an optimized one again. This is the only name of autolayout's that a pickle holds."""
    return importlib.import_module("autolayout.pipeline.models").load(model, stored)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'autolayout' has no attribute {name!r}")
    return getattr(importlib.import_module(f"autolayout.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
