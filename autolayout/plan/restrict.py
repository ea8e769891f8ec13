"""Narrow a layer's options to what the user pinned, or to what a saved plan chose."""

from __future__ import annotations

import dataclasses

from autolayout.plan.records import Options


def restricted(options: Options, implementation: str | None, layout: str | None, reason: str) -> Options:
    """Only the candidates that fit, where None fits any. The options are unchanged if none is available."""
    usable = [c for c in options.candidates if c.unavailable is None and layout in (None, c.choice.layout)]
    matching = [c for c in usable if implementation in (None, c.choice.implementation)]
    if not matching:
        return options
    found = [
        c if c in matching else dataclasses.replace(c, unavailable=c.unavailable or reason) for c in options.candidates
    ]
    return dataclasses.replace(options, candidates=tuple(found), note=reason)
