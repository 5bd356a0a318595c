"""The models of models.lua, in PyTorch."""

from collections.abc import Callable
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

Case = tuple[nn.Module, list[Tensor | BlockMask]]  # a module whose forward gives the loss, and its inputs


def norm(x: Tensor) -> Tensor:
    wide = x.float()
    return (wide * (wide.square().mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)


class Dense(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.up(x).relu().square())


class Experts(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.router = nn.Linear(width, 8, bias=False)
        self.up = nn.Parameter(torch.zeros(8, width, 4 * width))
        self.down = nn.Parameter(torch.zeros(8, 2 * width, width))

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, 1)
        n, width = rows.shape
        slots = int(n * 2 / 8 * 1.25)
        gates, chosen = self.router(rows).float().softmax(-1).topk(2)
        chosen = chosen.flatten()
        hot = torch.arange(8, device=x.device)[:, None] == chosen
        rank = hot.cumsum(1).gather(0, chosen[None])[0] - 1
        kept = rank < slots
        slot = torch.where(kept, chosen * slots + rank, 8 * slots)
        token = torch.arange(n, device=x.device).repeat_interleave(2)
        owner = torch.zeros(8 * slots + 1, dtype=torch.int64, device=x.device).scatter(0, slot, token)
        gate, value = (rows[owner[:-1]].view(8, slots, width) @ self.up).chunk(2, -1)
        out = ((F.silu(gate) * value) @ self.down).flatten(0, 1)[slot.clamp(max=8 * slots - 1)]
        return (out.view(n, 2, width) * (gates * kept.view(n, 2))[..., None]).sum(1).view(x.shape)


class Block(nn.Module):
    def __init__(self, width: int, head: int, feed: Callable[[int], nn.Module]) -> None:
        super().__init__()
        self.head = head
        self.q, self.k, self.v, self.out = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.feed = feed(width)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, visible: Tensor | BlockMask | None) -> Tensor:
        h, heads = norm(x), (-1, self.head)
        q = norm(rotate(self.q(h).unflatten(-1, heads), cos, sin)).transpose(1, 2)
        k = norm(rotate(self.k(h).unflatten(-1, heads), cos, sin)).transpose(1, 2)
        v = self.v(h).unflatten(-1, heads).transpose(1, 2)
        if visible is None or torch.is_tensor(visible):
            mixed = F.scaled_dot_product_attention(q, k, v, visible, is_causal=visible is None)
        else:
            mixed = flex_attention(q, k, v, block_mask=visible)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.feed(norm(x))


class Decoder(nn.Module):
    def __init__(self, s: SimpleNamespace, feed: Callable[[int], nn.Module]) -> None:
        super().__init__()
        self.tokens, self.head = nn.Embedding(s.vocab, s.width), nn.Linear(s.width, s.vocab, bias=False)
        self.blocks = nn.ModuleList(Block(s.width, s.head, feed) for _ in range(s.layers))
        angles = torch.outer(torch.arange(s.length).float(), 1e4 ** (-torch.arange(0, s.head, 2) / s.head))[:, None]
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())

    def forward(self, ids: Tensor, targets: Tensor, visible: Tensor | BlockMask | None = None) -> Tensor:
        x = norm(self.tokens(ids))
        for block in self.blocks:
            x = block(x, self.cos, self.sin, visible)
        logits = (self.head(norm(x)) / 15).tanh() * 15
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def decoder(small: bool, feed: Callable[[int], nn.Module], **changes: int) -> Case:
    s = (dict(vocab=512, width=128, head=32, layers=2, batch=4, length=128) if small
         else dict(vocab=50304, width=768, head=128, layers=12, batch=32, length=1024))
    s = SimpleNamespace(**s | changes)
    return Decoder(s, feed), list(torch.randint(s.vocab, (2, s.batch, s.length)))


def modern(small: bool) -> Case:
    return decoder(small, Dense)


def packed(small: bool) -> Case:
    """The block mask is made once, outside the timed step. The CPU has no FlexAttention backward, and gets a plain mask."""
    batch, length, window = (1, 512, 128) if small else (8, 4096, 1024)
    model, inputs = decoder(small, Dense, batch=batch, length=length)
    documents = (torch.arange(batch * length) // (window * 3 // 4)).view(batch, length)

    def visible(b: Tensor | int, h: Tensor | int, q: Tensor, k: Tensor) -> Tensor:
        return (q >= k) & (q - k < window) & (documents[b, q] == documents[b, k])

    at = torch.arange(length)
    mask = visible(0, 0, at[:, None], at) if small else create_block_mask(visible, batch, None, length, length)
    return model, [*inputs, mask]


def moe(small: bool) -> Case:
    return decoder(small, Experts, **({} if small else dict(layers=6, batch=16)))


class Encoder(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.feed = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.feed(self.norm2(x))


class ViT(nn.Module):
    def __init__(self, width: int, layers: int, side: int) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, width, 16, 16)
        self.cls, self.positions = nn.Parameter(torch.zeros(1, 1, width)), nn.Parameter(torch.zeros((side // 16) ** 2 + 1, width))
        self.blocks = nn.Sequential(*(Encoder(width) for _ in range(layers)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 1000)

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        x = self.patches(images).flatten(2).transpose(1, 2).float()
        x = torch.cat([self.cls.expand(len(x), 1, -1), x], 1) + self.positions
        return F.cross_entropy(self.head(self.norm(self.blocks(x)[:, 0])), labels)


def pictures(batch: int, side: int) -> list[Tensor]:
    return [torch.randn(batch, 3, side, side).to(memory_format=torch.channels_last), torch.randint(1000, (batch,))]


def vit(small: bool) -> Case:
    return (ViT(128, 2, 64), pictures(16, 64)) if small else (ViT(768, 12, 224), pictures(128, 224))


def conv_norm(inputs: int, outputs: int, size: int, stride: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.path = nn.Sequential(conv_norm(inputs, width, 1, 1), nn.ReLU(), conv_norm(width, width, 3, stride), nn.ReLU(),
                                  conv_norm(width, 4 * width, 1, 1))
        self.shortcut = conv_norm(inputs, 4 * width, 1, stride) if inputs != 4 * width else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return (self.path(x) + self.shortcut(x)).relu()


class ResNet(nn.Module):
    def __init__(self, base: int, depths: list[int]) -> None:
        super().__init__()
        steps, inputs = [conv_norm(3, base, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], base
        for stage, depth in enumerate(depths):
            for i in range(depth):
                width = base * 2**stage
                steps.append(Bottleneck(inputs, width, 2 if i == 0 and stage > 0 else 1))
                inputs = 4 * width
        self.body, self.head = nn.Sequential(*steps), nn.Linear(inputs, 1000)

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.head(self.body(images).mean((2, 3))), labels)


def resnet50(small: bool) -> Case:
    model, inputs = (ResNet(32, [1, 1, 1, 1]), pictures(16, 64)) if small else (ResNet(64, [3, 4, 6, 3]), pictures(128, 224))
    return model.to(memory_format=torch.channels_last), inputs


class Classifier(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(784, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(),
                                 nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10))

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.net(x), labels)


def mlp(small: bool) -> Case:
    batch = 256 if small else 4096
    return Classifier(256 if small else 1024), [torch.randn(batch, 784), torch.randint(10, (batch,))]


class Recurrent(nn.Module):
    def __init__(self, vocab: int, width: int) -> None:
        super().__init__()
        self.tokens, self.head = nn.Embedding(vocab, width), nn.Linear(width, vocab)
        self.lstm = nn.LSTM(width, width, 2, batch_first=True)

    def loss(self, hidden: Tensor, targets: Tensor) -> Tensor:  # apart, so that torch.compile takes it up after leaving the LSTM to cuDNN
        return F.cross_entropy(self.head(hidden).flatten(0, 1), targets.flatten())

    def forward(self, ids: Tensor, targets: Tensor) -> Tensor:
        return self.loss(self.lstm(self.tokens(ids))[0], targets)


def lstm(small: bool) -> Case:
    vocab, width, batch, length = (512, 128, 16, 32) if small else (10000, 1024, 64, 128)
    return Recurrent(vocab, width), list(torch.randint(vocab, (2, batch, length)))
