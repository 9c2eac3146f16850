"""Two LiDAR networks, written for any module that has spconv's layers."""

from types import ModuleType
from typing import Any

import torch
from torch import nn


def _norm(channels: int) -> nn.Module:
    return nn.BatchNorm1d(channels, eps=1e-3, momentum=1)


def _activated(spconv: ModuleType, conv: Any) -> nn.Module:  # noqa: ANN401
    return spconv.SparseSequential(conv, _norm(conv.out_channels), nn.ReLU())


def _same_sites(spconv: ModuleType, inputs: int, outputs: int, level: int) -> nn.Module:
    return spconv.SubMConv3d(inputs, outputs, 3, bias=False, indice_key=f"level {level}")


def second(spconv: ModuleType) -> nn.Module:
    """The backbone of SECOND (Yan et al. 2018), at OpenPCDet's widths."""
    convs = [_same_sites(spconv, 4, 16, 0), _same_sites(spconv, 16, 16, 0)]
    for level, (inputs, width, padding) in enumerate([(16, 32, 1), (32, 64, 1), (64, 64, (0, 1, 1))], 1):
        convs.append(spconv.SparseConv3d(inputs, width, 3, 2, padding, bias=False, indice_key=f"to {level}"))
        convs += [_same_sites(spconv, width, width, level) for _ in range(2)]
    convs.append(spconv.SparseConv3d(64, 128, (3, 1, 1), (2, 1, 1), bias=False, indice_key="to 4"))
    return spconv.SparseSequential(*(_activated(spconv, conv) for conv in convs))


class _BasicBlock(nn.Module):
    def __init__(self, spconv: ModuleType, inputs: int, width: int, level: int) -> None:
        super().__init__()
        first = _activated(spconv, _same_sites(spconv, inputs, width, level))
        self.branch = spconv.SparseSequential(first, _same_sites(spconv, width, width, level), _norm(width))
        self.shortcut = nn.Sequential(
            *([] if inputs == width else [nn.Linear(inputs, width, bias=False), _norm(width)])
        )

    def forward(self, x: Any) -> Any:  # noqa: ANN401
        out = self.branch(x)
        return out.replace_feature((out.features + self.shortcut(x.features)).relu())


class _Level(nn.Module):
    """Goes down from a level, through all the coarser ones, and back."""

    ENCODER = (32, 32, 64, 128, 256)
    DECODER = (96, 96, 128, 256, 256)
    BLOCKS = (2, 3, 4, 6)

    def __init__(self, spconv: ModuleType, level: int) -> None:
        super().__init__()
        own, coarse = self.ENCODER[level : level + 2]
        width, key = self.DECODER[level], f"to {level + 1}"
        self.inner = nn.Sequential(
            _activated(spconv, spconv.SparseConv3d(own, coarse, 2, 2, bias=False, indice_key=key)),
            *(_BasicBlock(spconv, coarse, coarse, level + 1) for _ in range(self.BLOCKS[level])),
            *([_Level(spconv, level + 1)] if level + 1 < len(self.BLOCKS) else []),
            _activated(
                spconv, spconv.SparseInverseConv3d(self.DECODER[level + 1], width, 2, key, bias=False)
            ),
        )
        self.blocks = nn.ModuleList(
            _BasicBlock(spconv, inputs, width, level) for inputs in (width + own, width)
        )

    def forward(self, x: Any) -> Any:  # noqa: ANN401
        skip, x = x.features, self.inner(x)
        x = x.replace_feature(torch.cat([x.features, skip], 1))
        del skip
        for block in self.blocks:
            x = block(x)
        return x


class UNet(nn.Module):
    """A U-Net with ResNet-34's depth (Choy et al. 2019), for 19 classes."""

    def __init__(self, spconv: ModuleType) -> None:
        super().__init__()
        self.stem = _activated(spconv, _same_sites(spconv, 4, 32, 0))
        self.levels, self.head = _Level(spconv, 0), nn.Linear(96, 19)

    def forward(self, x: Any) -> Any:  # noqa: ANN401
        x = self.levels(self.stem(x))
        return x.replace_feature(self.head(x.features))
