"""Run `autolayout profile MODEL`: load the model, make its sample, and send both through the pipeline."""

from __future__ import annotations

import argparse
import logging
import os
import random
import re

import numpy
import torch

import autolayout
from autolayout import devices
from autolayout.cli import models, samples, weights
from autolayout.errors import InputError
from autolayout.pipeline.arguments import Arguments
from autolayout.pipeline.models import optimize as optimize_model
from autolayout.report import Report
from autolayout.report.wording import plural
from autolayout.sandbox.inputs import check_method

logger = logging.getLogger(__name__)


def optimize(args: argparse.Namespace) -> Report:
    """Optimize the model that the flags name, and return the report. Raises InputError."""
    device = _device(args.device)
    with device.selected():
        return _optimize_on(device, args)


def _optimize_on(device: devices.Device, args: argparse.Namespace) -> Report:
    # Weights and samples are random; runs repeat, and plans replay, only if they are the same each time.
    for seed in (random.seed, numpy.random.seed, torch.manual_seed):
        seed(0)
    loaded = models.load(args.model or "autolayout.demo:detector", pretrained=not args.weights)
    model, method = loaded.model, args.method or "forward"
    check_method(model, method)
    with models.blame(f"cannot move the model to {device.device}"):
        model.to(device.device)
    # A factory that froze some layers of a training model has already said what it wants.
    if not (args.train and model.training):
        model.train(args.train)
    if args.weights:
        weights.load(model, os.path.expanduser(args.weights), device.device)
    sample, guessed = samples.choose(loaded, args.input_shape, device.device, method)
    logger.info("optimizing %s.%s on %s", loaded.name, method, device.device)
    arguments = Arguments(
        strategy=args.strategy or "measured",
        budget=args.budget,
        compile=args.compile,
        autocast=device.autocast_dtype if args.amp else None,
        plan=args.plan and os.path.expanduser(args.plan),
        tensorboard=args.tensorboard and os.path.expanduser(args.tensorboard),
        method=method,
        profiles=True,  # on a replay too: `check` needs the figures
        repeats_effects=True,
        plan_after=None,
    )
    try:
        fast = optimize_model(model, sample, arguments)
    except InputError as error:
        if guessed:
            raise InputError(f"{error} (The input shape {guessed} was a guess; set it with --input-shape.)") from error
        raise
    data = autolayout.report_of(fast).data
    return Report({**data, "model": {**data["model"], "name": loaded.name if args.model else "detector"}})


def _device(name: str | None) -> devices.Device:
    """Return the device that --device names. Raises InputError if the machine has no such device."""
    match = re.fullmatch(r"(cpu|cuda)(?::([0-9]{1,9}))?", (name or devices.default().type).strip().lower())
    if not match:
        raise InputError(f"unknown device '{name}'; use cpu, cuda or cuda:N")
    first, index = devices.of(match[1]), int(match[2] or 0)
    if index >= first.count():
        found = plural(first.count(), f"{first.type.upper()} device")
        raise InputError(f"cannot use {name}: torch sees {found}; try --device cpu")
    if first.is_host:
        return first
    return devices.of(torch.device(first.type, index))
