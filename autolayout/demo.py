"""The built-in model: a small SSD-style detector with random weights, in plain torch."""

from __future__ import annotations

from itertools import pairwise

import torch
from torch import nn


def _convolution(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
    )


class Bottleneck(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.reduce = _convolution(channels, channels // 4, kernel=1)
        self.mix = _convolution(channels // 4, channels // 4)
        self.expand = nn.Conv2d(channels // 4, channels, 1, bias=False)
        self.norm = nn.BatchNorm2d(channels)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.relu(x + self.norm(self.expand(self.mix(self.reduce(x)))))


class Detector(nn.Module):
    """Returns box offsets (batch, boxes, 4) and class scores (batch, boxes, classes) from three feature maps."""

    def __init__(self, classes: int = 10, anchors: int = 4) -> None:
        super().__init__()
        widths = (64, 96, 128, 192)
        self.classes = classes
        self.stem = nn.Sequential(_convolution(3, widths[0], stride=2), nn.MaxPool2d(3, 2, 1), Bottleneck(widths[0]))
        self.stages = nn.ModuleList(
            nn.Sequential(_convolution(inputs, outputs, stride=2), Bottleneck(outputs))
            for inputs, outputs in pairwise(widths)
        )
        self.boxes = nn.ModuleList(nn.Conv2d(width, anchors * 4, 3, padding=1) for width in widths[1:])
        self.scores = nn.ModuleList(nn.Conv2d(width, anchors * classes, 3, padding=1) for width in widths[1:])

    def forward(self, images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        x = self.stem(images)
        boxes, scores = [], []
        for stage, locate, classify in zip(self.stages, self.boxes, self.scores, strict=True):
            x = stage(x)
            boxes.append(locate(x).permute(0, 2, 3, 1).reshape(x.shape[0], -1, 4))
            scores.append(classify(x).permute(0, 2, 3, 1).reshape(x.shape[0], -1, self.classes))
        return torch.cat(boxes, 1), torch.cat(scores, 1)


def detector() -> tuple[nn.Module, torch.Tensor]:
    """The detector in eval mode and a batch of images, the same on every call. Draws nothing from the caller's RNG."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return Detector().eval(), torch.randn(4, 3, 128, 128)
