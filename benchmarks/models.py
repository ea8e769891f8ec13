"""The architectures that are measured, with random weights. Needs torchvision."""

from __future__ import annotations

import itertools
from collections.abc import Callable

import torch
from torch import nn
from torchvision import models


class Skip(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x)


def super_resolution(width: int = 32) -> nn.Module:
    def conv(inputs: int = width, outputs: int = width) -> nn.Module:
        return nn.Conv2d(inputs, outputs, 3, padding=1)

    blocks = [Skip(conv(), nn.ReLU(), conv()) for _ in range(4)]
    return nn.Sequential(conv(3), *blocks, conv(outputs=4 * width), nn.PixelShuffle(2), conv(outputs=3))


def image_translation(width: int = 32, blocks: int = 4) -> nn.Module:
    """A ResNet generator: reflection padding and InstanceNorm throughout."""

    def unit(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> list[nn.Module]:
        convolution = nn.Conv2d(inputs, outputs, kernel, stride)
        return [nn.ReflectionPad2d(kernel // 2), convolution, nn.InstanceNorm2d(outputs), nn.ReLU()]

    layers, steps = unit(3, width, 7), list(itertools.pairwise((width, 2 * width, 4 * width)))
    for narrow, wide in steps:
        layers += unit(narrow, wide, stride=2)
    layers += [Skip(*unit(wide, wide), *unit(wide, wide)[:-1]) for _ in range(blocks)]
    for narrow, wide in reversed(steps):
        layers += [nn.ConvTranspose2d(wide, narrow, 3, 2, 1, 1), nn.InstanceNorm2d(narrow), nn.ReLU()]
    return nn.Sequential(*layers, *unit(width, 3, 7)[:2])


class UNet(nn.Module):
    """A diffusion-style U-Net: GroupNorm and SiLU before every convolution."""

    def __init__(self, width: int = 64, depth: int = 2, outer: int = 3) -> None:
        super().__init__()

        def unit(inputs: int, outputs: int) -> list[nn.Module]:
            return [nn.GroupNorm(8, inputs), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, padding=1)]

        self.down = nn.Sequential(
            nn.Conv2d(outer, width, 3, 1 if outer == 3 else 2, 1), Skip(*unit(width, width), *unit(width, width))
        )
        self.inner = UNet(2 * width, depth - 1, width) if depth else None
        self.up = nn.Sequential(*unit(2 * width if depth else width, width), *unit(width, outer))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.down(x)
        if self.inner is not None:
            x = torch.cat([x, nn.functional.interpolate(self.inner(x), scale_factor=2.0)], 1)
        return self.up(x)


class SSD300(nn.Module):
    """SSD on ResNet-50, as in NVIDIA's example: 8,732 boxes from a 300x300 image."""

    def __init__(self, classes: int = 81) -> None:
        super().__init__()
        resnet = models.resnet50()
        resnet.layer3[0].conv2.stride = resnet.layer3[0].downsample[0].stride = (1, 1)
        self.backbone, self.classes = nn.Sequential(*list(resnet.children())[:7]), classes
        widths, anchors = (1024, 512, 512, 256, 256, 256), (4, 6, 6, 6, 4, 4)
        self.extras = nn.ModuleList()
        for index, (inputs, outputs) in enumerate(itertools.pairwise(widths)):
            middle, (stride, padding) = outputs // 2, (2, 1) if index < 3 else (1, 0)
            first = nn.Conv2d(inputs, middle, 1, bias=False), nn.BatchNorm2d(middle), nn.ReLU(inplace=True)
            second = nn.Conv2d(middle, outputs, 3, stride, padding, bias=False), nn.BatchNorm2d(outputs)
            self.extras.append(nn.Sequential(*first, *second, nn.ReLU(inplace=True)))
        self.boxes, self.scores = (
            nn.ModuleList(nn.Conv2d(w, count * size, 3, padding=1) for w, count in zip(widths, anchors, strict=True))
            for size in (4, classes)
        )

    def forward(self, images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        maps = [self.backbone(images)]
        for extra in self.extras:
            maps.append(extra(maps[-1]))
        boxes, scores = (
            torch.cat([head(x).reshape(len(x), size, -1) for head, x in zip(heads, maps, strict=True)], 2)
            for heads, size in ((self.boxes, 4), (self.scores, self.classes))
        )
        return boxes, scores


Workload = tuple[Callable[[], nn.Module], tuple[int, ...]]
CPU: dict[str, Workload] = {
    "resnet50": (models.resnet50, (4, 3, 160, 160)),
    "mobilenet_v3": (models.mobilenet_v3_large, (4, 3, 224, 224)),
    "efficientnet_b0": (models.efficientnet_b0, (4, 3, 160, 160)),
    "shufflenet": (models.shufflenet_v2_x1_0, (4, 3, 224, 224)),
    "densenet121": (models.densenet121, (2, 3, 160, 160)),
    "convnext_tiny": (models.convnext_tiny, (2, 3, 160, 160)),
    "squeezenet": (models.squeezenet1_1, (4, 3, 224, 224)),
    "super_resolution": (super_resolution, (2, 3, 96, 96)),
    "image_translation": (image_translation, (1, 3, 128, 128)),
    "r3d_18": (models.video.r3d_18, (1, 3, 8, 64, 64)),
}
GPU: dict[str, Workload] = {
    "ssd300": (SSD300, (64, 3, 300, 300)),
    "resnet50": (models.resnet50, (128, 3, 224, 224)),
    "unet": (UNet, (32, 3, 128, 128)),
    "resnext50": (models.resnext50_32x4d, (64, 3, 224, 224)),
    "r3d_18": (models.video.r3d_18, (16, 3, 16, 112, 112)),
}
# The same kinds of layer, small enough to rehearse the GPU check on a CPU.
REHEARSAL: dict[str, Workload] = {
    "unet": (lambda: UNet(16, 1), (2, 3, 16, 16)),
    "3d": (lambda: nn.Sequential(nn.Conv3d(3, 16, 3), nn.ReLU(), nn.Conv3d(16, 16, 3)), (2, 3, 6, 12, 12)),
}
