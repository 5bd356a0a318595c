"""The model of mobile.lua, in PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

STAGES = [(1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1)]


def unit(inputs: int, outputs: int, size: int, stride: int, groups: int, is_linear: bool = False) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.Identity() if is_linear else nn.ReLU6())


class Inverted(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, expansion: int) -> None:
        super().__init__()
        wide = inputs * expansion
        self.path = nn.Sequential(unit(inputs, wide, 1, 1, 1) if expansion > 1 else nn.Identity(),
                                  unit(wide, wide, 3, stride, wide), unit(wide, outputs, 1, 1, 1, True))
        self.has_residual = stride == 1 and inputs == outputs

    def forward(self, x: Tensor) -> Tensor:
        return x + self.path(x) if self.has_residual else self.path(x)


class MobileNet(nn.Module):
    def __init__(self, stages: list[tuple[int, int, int, int]], features: int) -> None:
        super().__init__()
        steps, inputs = [unit(3, 32, 3, 2, 1)], 32
        for expansion, width, depth, stride in stages:
            for i in range(depth):
                steps.append(Inverted(inputs, width, stride if i == 0 else 1, expansion))
                inputs = width
        self.body, self.head = nn.Sequential(*steps, unit(inputs, features, 1, 1, 1)), nn.Linear(features, 1000)

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.head(self.body(images).mean((2, 3))), labels)


def mobilenet(small: bool) -> tuple[nn.Module, list[Tensor]]:
    model, batch, side = (MobileNet(STAGES[:4], 256), 16, 64) if small else (MobileNet(STAGES, 1280), 128, 224)
    images = torch.randn(batch, 3, side, side).to(memory_format=torch.channels_last)
    return model.to(memory_format=torch.channels_last), [images, torch.randint(1000, (batch,))]
