"""The models of papers.lua, in PyTorch."""

import math
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Case = tuple[nn.Module, list[Tensor]]  # a module whose forward gives the loss, and its inputs


def register_angles(module: nn.Module, length: int, size: int) -> None:
    turns = torch.outer(torch.arange(length).float(), 1e4 ** (-torch.arange(0, size, 2) / size))[:, None]
    module.register_buffer("cos", turns.cos())
    module.register_buffer("sin", turns.sin())


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)


def attend(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    """Takes [batch, length, heads, size], and joins the heads of the result."""
    mixed = F.scaled_dot_product_attention(
        q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), is_causal=causal, enable_gqa=q.size(2) != k.size(2)
    )
    return mixed.transpose(1, 2).flatten(2)


def batch_of(s: SimpleNamespace) -> list[Tensor]:
    return list(torch.randint(s.vocab, (2, s.batch, s.length)))


class RMSNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        return (wide * (wide.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * (1 + self.gain)).to(x.dtype)


class SandwichBlock(nn.Module):
    def __init__(self, s: SimpleNamespace) -> None:
        super().__init__()
        self.head = s.head
        self.before_attention, self.after_attention = RMSNorm(s.width), RMSNorm(s.width)
        self.before_feed, self.after_feed = RMSNorm(s.width), RMSNorm(s.width)
        self.q, self.out = (nn.Linear(s.width, s.width, bias=False) for _ in range(2))
        self.k, self.v = (nn.Linear(s.width, s.kv_heads * s.head, bias=False) for _ in range(2))
        self.gate, self.up = (nn.Linear(s.width, s.hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(s.hidden, s.width, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        h, heads = self.before_attention(x), (-1, self.head)
        q = rotate(self.q(h).unflatten(-1, heads), cos, sin)
        k = rotate(self.k(h).unflatten(-1, heads), cos, sin)
        x = x + self.after_attention(self.out(attend(q, k, self.v(h).unflatten(-1, heads), True)))
        h = self.before_feed(x)
        return x + self.after_feed(self.down(F.gelu(self.gate(h), approximate="tanh") * self.up(h)))


class Sandwich(nn.Module):
    def __init__(self, s: SimpleNamespace) -> None:
        super().__init__()
        self.tokens, self.norm = nn.Embedding(s.vocab, s.width), RMSNorm(s.width)
        self.blocks = nn.ModuleList(SandwichBlock(s) for _ in range(s.layers))
        register_angles(self, s.length, s.head)

    def forward(self, ids: Tensor, targets: Tensor) -> Tensor:
        x = self.tokens(ids)
        x = x * math.sqrt(x.size(-1))
        for block in self.blocks:
            x = block(x, self.cos, self.sin)
        logits = F.linear(self.norm(x), self.tokens.weight)
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), label_smoothing=0.1)


def sandwich(small: bool) -> Case:
    s = (SimpleNamespace(vocab=509, width=192, head=96, kv_heads=1, hidden=512, layers=2, batch=4, length=128) if small
         else SimpleNamespace(vocab=50257, width=1152, head=96, kv_heads=4, hidden=3072, layers=8, batch=16, length=1024))
    return Sandwich(s), batch_of(s)


class LayerNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gain, self.bias = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor) -> Tensor:
        centred = x - x.mean(-1, keepdim=True)
        return centred / (centred.square().mean(-1, keepdim=True) + 1e-5).sqrt() * self.gain + self.bias


def rotate_part(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    size = 2 * cos.size(-1)
    turned, rest = x.split([size, x.size(-1) - size], -1)
    return torch.cat([rotate(turned, cos, sin), rest], -1)


class ParallelBlock(nn.Module):
    def __init__(self, s: SimpleNamespace) -> None:
        super().__init__()
        self.head, self.norm = s.head, LayerNorm(s.width)
        self.qkv, self.out = nn.Linear(s.width, 3 * s.width), nn.Linear(s.width, s.width)
        self.up, self.down = nn.Linear(s.width, 4 * s.width), nn.Linear(4 * s.width, s.width)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        h = self.norm(x)
        q, k, v = self.qkv(h).unflatten(-1, (-1, 3 * self.head)).chunk(3, -1)
        mixed = attend(rotate_part(q, cos, sin), rotate_part(k, cos, sin), v, True)
        return x + self.out(mixed) + self.down(F.gelu(self.up(h)))


class Parallel(nn.Module):
    def __init__(self, s: SimpleNamespace) -> None:
        super().__init__()
        self.tokens, self.norm = nn.Embedding(s.vocab, s.width), LayerNorm(s.width)
        self.blocks = nn.ModuleList(ParallelBlock(s) for _ in range(s.layers))
        self.head = nn.Linear(s.width, s.vocab, bias=False)
        register_angles(self, s.length, s.rotated)

    def forward(self, ids: Tensor, targets: Tensor) -> Tensor:
        x = self.tokens(ids)
        for block in self.blocks:
            x = block(x, self.cos, self.sin)
        logits = self.head(self.norm(x)).float()
        log_z = logits.logsumexp(-1)
        chosen = logits.gather(-1, targets[..., None]).squeeze(-1)
        return (log_z - chosen).mean() + 1e-4 * log_z.square().mean()


def parallel(small: bool) -> Case:
    s = (SimpleNamespace(vocab=512, width=160, head=80, rotated=32, layers=2, batch=4, length=128) if small
         else SimpleNamespace(vocab=32000, width=1280, head=80, rotated=32, layers=8, batch=16, length=1024))
    return Parallel(s), batch_of(s)


def modulate(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], eps=1e-6) * (1 + scale) + shift


def patches(images: Tensor) -> Tensor:
    side = images.size(2) // 2
    return images.view(len(images), 4, side, 2, side, 2).permute(0, 2, 4, 3, 5, 1).reshape(len(images), side * side, 16)


class DiTBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.modulation = nn.Linear(width, 6 * width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        shift1, scale1, gate1, shift2, scale2, gate2 = self.modulation(F.silu(condition)).chunk(6, -1)
        q, k, v = self.qkv(modulate(x, shift1, scale1)).unflatten(-1, (-1, 64)).chunk(3, 2)
        x = x + gate1 * self.out(attend(q, k, v, False))
        return x + gate2 * self.down(F.gelu(self.up(modulate(x, shift2, scale2)), approximate="tanh"))


class DiT(nn.Module):
    def __init__(self, width: int, layers: int, side: int) -> None:
        super().__init__()
        self.embed, self.positions = nn.Linear(16, width), nn.Parameter(torch.zeros((side // 2) ** 2, width))
        self.time_in, self.time_out = nn.Linear(256, width), nn.Linear(width, width)
        self.classes = nn.Embedding(1000, width)
        self.blocks = nn.ModuleList(DiTBlock(width) for _ in range(layers))
        self.modulation, self.head = nn.Linear(width, 2 * width), nn.Linear(width, 16)
        self.register_buffer("rates", 1e3 * 1e4 ** (-torch.arange(128) / 128))

    def forward(self, images: Tensor, noise: Tensor, times: Tensor, labels: Tensor) -> Tensor:
        t, turns = times.view(-1, 1, 1, 1), times[:, None] * self.rates
        time = self.time_out(F.silu(self.time_in(torch.cat([turns.cos(), turns.sin()], -1))))
        condition = (time + self.classes(labels))[:, None]
        x = self.embed(patches((1 - t) * images + t * noise)) + self.positions
        for block in self.blocks:
            x = block(x, condition)
        velocity = self.head(modulate(x, *self.modulation(F.silu(condition)).chunk(2, -1)))
        return (velocity - patches(noise - images)).square().mean()


def dit(small: bool) -> Case:
    width, layers, batch, side = (128, 2, 8, 16) if small else (768, 12, 128, 32)
    images, noise = torch.randn(2, batch, 4, side, side)
    return DiT(width, layers, side), [images, noise, torch.rand(batch), torch.randint(1000, (batch,))]
