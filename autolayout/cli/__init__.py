"""The `autolayout` command. Only `profile` of a model, and a program under `run`, import torch."""

from autolayout.cli.commands import main

__all__ = ["main"]
