"""The `autolayout` command. Only `profile` of a model imports torch."""

from autolayout.cli.commands import main

__all__ = ["main"]
