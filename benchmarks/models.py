"""The architectures that are measured, with random weights. Needs torchvision."""

from __future__ import annotations

import functools
import importlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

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


class _VaeBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, groups: int) -> None:
        super().__init__()
        self.body = nn.Sequential()
        for width in (inputs, outputs):
            self.body.extend([nn.GroupNorm(groups, width, 1e-6), nn.SiLU(), nn.Conv2d(width, outputs, 3, padding=1)])
        self.shortcut = nn.Conv2d(inputs, outputs, 1) if inputs != outputs else nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.shortcut(x) + self.body(x)


class _SelfAttention(nn.Module):
    """One head over all the pixels of an image."""

    def __init__(self, width: int, groups: int) -> None:
        super().__init__()
        self.norm = nn.GroupNorm(groups, width, 1e-6)
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        tokens = self.norm(x).flatten(2).transpose(1, 2).unsqueeze(1)
        mixed = nn.functional.scaled_dot_product_attention(self.query(tokens), self.key(tokens), self.value(tokens))
        return x + self.out(mixed).squeeze(1).transpose(1, 2).reshape(x.shape)


def vae_decoder(widths: Sequence[int] = (512, 512, 256, 128), blocks: int = 3, groups: int = 32) -> nn.Module:
    """The decoder of Stable Diffusion's autoencoder: from 4 latent channels to an image of 8 times their size."""
    width = widths[0]
    layers = [nn.Conv2d(4, width, 3, padding=1), _VaeBlock(width, width, groups)]
    layers += [_SelfAttention(width, groups), _VaeBlock(width, width, groups)]
    for level, outputs in enumerate(widths):
        if level:
            layers += [nn.Upsample(scale_factor=2.0), nn.Conv2d(width, width, 3, padding=1)]
        for _ in range(blocks):
            layers.append(_VaeBlock(width, outputs, groups))
            width = outputs
    return nn.Sequential(*layers, nn.GroupNorm(groups, width, 1e-6), nn.SiLU(), nn.Conv2d(width, 3, 3, padding=1))


def group_norm_resnet() -> nn.Module:
    """ResNet-50 with GroupNorm in place of BatchNorm."""
    return models.resnet50(norm_layer=functools.partial(nn.GroupNorm, 32))


class UNet3d(nn.Module):
    """A U-Net for volumes in the style of nnU-Net: InstanceNorm and LeakyReLU after every convolution."""

    def __init__(self, widths: Sequence[int] = (32, 64, 128, 256), classes: int = 4) -> None:
        super().__init__()

        def stage(inputs: int, outputs: int, stride: int) -> nn.Module:
            layers = nn.Sequential()
            for convolution in (nn.Conv3d(inputs, outputs, 3, stride, 1), nn.Conv3d(outputs, outputs, 3, 1, 1)):
                layers.extend([convolution, nn.InstanceNorm3d(outputs, affine=True), nn.LeakyReLU(inplace=True)])
            return layers

        steps = list(itertools.pairwise(widths))
        self.stem, self.head = stage(1, widths[0], 1), nn.Conv3d(widths[0], classes, 1)
        self.down = nn.ModuleList(stage(narrow, wide, 2) for narrow, wide in steps)
        self.up = nn.ModuleList(nn.ConvTranspose3d(wide, narrow, 2, 2) for narrow, wide in reversed(steps))
        self.merge = nn.ModuleList(stage(2 * narrow, narrow, 1) for narrow, _ in reversed(steps))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skips = [self.stem(x)]
        for down in self.down:
            skips.append(down(skips[-1]))
        x = skips.pop()
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([up(x), skips.pop()], 1))
        return self.head(x)


def _small_resnet(norm: Callable[[int], nn.Module] = nn.BatchNorm2d) -> nn.Module:
    block = models.resnet.Bottleneck(32, 8, norm_layer=norm)
    return nn.Sequential(nn.Conv2d(3, 32, 7, 2, 3, bias=False), norm(32), nn.ReLU(), nn.MaxPool2d(3, 2, 1), block)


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


def speech_front_end(width: int = 256) -> nn.Module:
    """The feature extractor of wav2vec 2.0, which takes a waveform."""
    layers = [nn.Conv1d(1, width, 10, 5, bias=False), nn.GroupNorm(width, width), nn.GELU()]
    for kernel in (3, 3, 3, 3, 2, 2):
        layers += [nn.Conv1d(width, width, kernel, 2, bias=False), nn.GELU()]
    return nn.Sequential(*layers)


def _from_package(package: str, builder: str, *args: Any, **kwargs: Any) -> Callable[[], nn.Module]:
    """Return a function that builds another package's model, and imports that package only then."""
    return lambda: getattr(importlib.import_module(package), builder)(*args, **kwargs)


_timm = functools.partial(_from_package, "timm", "create_model")
_monai = functools.partial(_from_package, "monai.networks.nets")
_segmentation = functools.partial(_from_package, "segmentation_models_pytorch", encoder_weights=None)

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
# Odd channel counts, groups, GroupNorm, mixed kernel sizes, attention and 3-D.
OTHERS: dict[str, Workload] = {
    "regnety_008": (_timm("regnety_008"), (4, 3, 160, 160)),
    "resnext50": (models.resnext50_32x4d, (2, 3, 160, 160)),
    "mixnet_s": (_timm("mixnet_s"), (4, 3, 160, 160)),
    "ghostnet_100": (_timm("ghostnet_100"), (4, 3, 160, 160)),
    "rexnet_100": (_timm("rexnet_100"), (4, 3, 160, 160)),
    "mobilevit_xs": (_timm("mobilevit_xs"), (2, 3, 192, 192)),
    "resnet50_gn": (_timm("resnet50_gn"), (2, 3, 160, 160)),
    "convnextv2_atto": (_timm("convnextv2_atto"), (4, 3, 160, 160)),
    "smp_unet": (_segmentation("Unet", "resnet18"), (1, 3, 192, 192)),
    "smp_deeplab": (_segmentation("DeepLabV3Plus", "mobilenet_v2"), (2, 3, 192, 192)),
    "monai_unet": (_monai("UNet", 3, 1, 2, (16, 32, 64, 128), (2, 2, 2), num_res_units=2), (1, 1, 64, 64, 64)),
    "monai_segresnet": (_monai("SegResNet", in_channels=1), (1, 1, 48, 48, 48)),
}
# One input at a time through networks that mix convolutions with attention, and through an audio model.
HYBRIDS: dict[str, Workload] = {
    "swin_tiny": (_timm("swin_tiny_patch4_window7_224"), (1, 3, 224, 224)),
    "efficientvit_b1": (_timm("efficientvit_b1"), (1, 3, 224, 224)),
    "efficientformerv2_s1": (_timm("efficientformerv2_s1"), (1, 3, 224, 224)),
    "mobilevitv2_075": (_timm("mobilevitv2_075"), (1, 3, 256, 256)),
    "pvt_v2_b0": (_timm("pvt_v2_b0"), (1, 3, 224, 224)),
    "levit_128s": (_timm("levit_128s"), (1, 3, 224, 224)),
    "resnest14d": (_timm("resnest14d"), (1, 3, 224, 224)),
    "maxvit_pico": (_timm("maxvit_pico_rw_256"), (1, 3, 256, 256)),
    "coat_lite_tiny": (_timm("coat_lite_tiny"), (1, 3, 224, 224)),
    "xcit_nano": (_timm("xcit_nano_12_p16_224"), (1, 3, 224, 224)),
    "smp_segformer": (_segmentation("Segformer", "mit_b0", classes=19), (1, 3, 256, 256)),
    "speech_front_end": (speech_front_end, (1, 1, 32000)),
}
GPU: dict[str, Workload] = {
    "ssd300": (SSD300, (64, 3, 300, 300)),
    "resnet50": (models.resnet50, (128, 3, 224, 224)),
    "vae_decoder": (vae_decoder, (4, 4, 64, 64)),
    "group_norm_resnet": (group_norm_resnet, (128, 3, 224, 224)),
    "unet3d": (UNet3d, (2, 1, 96, 96, 96)),
    "unet": (UNet, (32, 3, 128, 128)),
    "resnext50": (models.resnext50_32x4d, (64, 3, 224, 224)),
    "r3d_18": (models.video.r3d_18, (16, 3, 16, 112, 112)),
}
# The same kinds of layer, small enough to rehearse the GPU check on a CPU.
REHEARSAL: dict[str, Workload] = {
    "resnet50": (_small_resnet, (2, 3, 32, 32)),
    "ssd300": (lambda: nn.Sequential(_small_resnet(), nn.Conv2d(32, 4 * 81, 3, padding=1)), (2, 3, 30, 30)),
    "vae_decoder": (functools.partial(vae_decoder, (32, 16), 1, 4), (2, 4, 8, 8)),
    "group_norm_resnet": (lambda: _small_resnet(functools.partial(nn.GroupNorm, 4)), (2, 3, 32, 32)),
    "unet3d": (functools.partial(UNet3d, (8, 16)), (2, 1, 8, 8, 8)),
}
