"""Learning to Compose (Jung et al. 2024): good slots are those that can be mixed.

Reconstruction asks only that the slots together hold the scene, not that each holds an object.
So L2C adds a second test. Take some slots from one image and the rest from another, and draw the
mixture. If slots are whole objects, the result is another plausible scene; if one holds half a
chair, it is not. The judge of "plausible" is the diffusion decoder that is being trained anyway.

    image 1 -> encoder -> slots --+--> diffusion decoder (L_Diff),  surrogate decoder (L_Recon)
                                  +--> mix -> surrogate -> composite -> is it likely?  (L_Prior)
    image 2 -> encoder -> slots --+                                  -> do kept objects stay? (L_Reg)

    python l2c.py --dataset textured                      minutes on a laptop, with no download
    python l2c.py --dataset clevrtex                      the paper's recipe on CUDA
    python l2c.py --dataset clevrtex --model lsd          the baseline: L_Diff alone
    torchrun --nproc-per-node 4 l2c.py --dataset clevrtex

Shapes:  B images   K slots   D numbers a slot   N feature positions   T latent cells   C channels
"""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

if __name__ == "__main__":  # `python -m` looks in the working folder first, which may have a `data` of its own
    sys.path.insert(0, str(Path(__file__).parent))

import data
import metrics
from diffusion_decoder import (
    LEVELS,
    VAE,
    Attention,
    Diffusion,
    Patches,
    SmallDenoiser,
    UNet,
    as_image,
    as_tokens,
    gated_mlp,
    smooth_places,
    waves,
)
from slot_attention import PositionCode, SlotAttention, float32, grid, mlp
from support import UserError, cli, commands, figures, optimiser, reports, segment
from support.machine import Machine, MachineSettings
from support.runs import Run

# ------------------------------------------------------------------------------------------------
# The slot encoder


def start_as_released(module: nn.Module) -> None:
    """Xavier weights and zero biases, but Kaiming weights before a ReLU."""
    before_relu = {a for parent in module.modules() if isinstance(parent, nn.Sequential)
                   for a, b in pairwise(parent.children()) if isinstance(b, nn.ReLU)}
    for layer in module.modules():
        if isinstance(layer, nn.Linear):
            (nn.init.kaiming_uniform_ if layer in before_relu else nn.init.xavier_uniform_)(layer.weight)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)


class SlotEncoder(nn.Module):
    """E_theta: a backbone, a position code, and Slot Attention as in slot_attention.py."""

    points: Tensor

    def __init__(self, backbone: nn.Module, channels: int, side: int, dim: int, iterations: int,
                 implicit: bool, summary: nn.Module | None = None) -> None:
        super().__init__()
        self.backbone, self.side, self.summary = backbone, side, summary
        self.code, self.mlp = PositionCode(channels), mlp(channels, channels, channels)
        self.attention = SlotAttention(channels, dim, iterations, hidden=dim, bias=False, implicit=implicit)
        self.register_buffer("points", grid(side), persistent=False)
        start_as_released(nn.ModuleList([self.mlp, self.attention]))
        nn.init.xavier_uniform_(self.attention.mean)
        nn.init.orthogonal_(self.attention.update.from_slot.weight)

    def forward(self, image: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        features = as_tokens(self.backbone(image.to(memory_format=torch.channels_last)))  # (B, N, C)
        features = self.mlp(features + self.code(self.points).to(features.dtype))
        # Eq. 2: A = softmax over slots of k(z) q(S)^T / sqrt(D).  Eq. 3: S <- GRU(S, mean of v(z) under A).
        slots, attention = self.attention(features, noise)                  # (B, K, D), (B, K, N)
        return self.summary(slots, attention, image) if self.summary else slots, attention


def cnn_backbone(width: int, outputs: int) -> nn.Sequential:
    """Figure 3's weaker encoder. Its BatchNorm sees only the piece of the batch that it is given."""
    layers: list[nn.Module] = []
    for _ in range(4):
        layers += [nn.Conv2d(width, width, 5, padding=2), nn.BatchNorm2d(width), nn.ReLU()]
    return nn.Sequential(*layers, nn.Conv2d(width, outputs, 5, padding=2))


class SmallUNet(nn.Module):
    """The `quick` preset's backbone: down twice and up again, with the way across added, not stacked."""

    def __init__(self, width: int, outputs: int, stride: int) -> None:
        super().__init__()

        def conv(a: int, b: int, kernel: int = 3, stride: int = 1) -> nn.Sequential:
            return nn.Sequential(nn.Conv2d(a, b, kernel, stride, padding=1), nn.ReLU())

        self.half_size = nn.Sequential(conv(3, width, 4, 2), conv(width, width))
        self.quarter_size = nn.Sequential(conv(width, 2 * width, 4, 2), conv(2 * width, 2 * width),
                                          nn.ConvTranspose2d(2 * width, width, 2, 2))
        self.head = nn.Sequential(conv(width, width), nn.ConvTranspose2d(width, outputs, 2 // stride, 2 // stride))

    def forward(self, image: Tensor) -> Tensor:
        x = self.half_size(image)                                           # (B, width, H / 2, W / 2)
        return self.head(x + self.quarter_size(x))                          # (B, C, H / stride, W / stride)


# ------------------------------------------------------------------------------------------------
# The surrogate decoder


class TransformerBlock(nn.Module):
    def __init__(self, width: int, heads: int, feed_forward: nn.Sequential, dropout: float, first: bool) -> None:
        super().__init__()
        self.first, self.drop = first, nn.Dropout(dropout)
        self.norm1, self.among_cells = nn.LayerNorm(width), Attention(width, heads, out_bias=False, dropout=dropout)
        self.norm2, self.to_slots = nn.LayerNorm(width), Attention(width, heads, out_bias=False, dropout=dropout)
        self.mlp = feed_forward

    def forward(self, x: Tensor, slots: Tensor) -> Tensor:
        normed = self.norm1(x)                                              # (B, T, C)
        # In the released code, the first block also normalises the stream that it adds to.
        x = (normed if self.first else x) + self.drop(self.among_cells(normed))
        x = x + self.drop(self.to_slots(self.norm2(x), slots))
        return x + self.drop(self.mlp(x))


class Transformer(nn.Module):
    """One token for each of the side x side latent cells. The tokens read each other and the slots."""

    def __init__(self, side: int, outputs: int, slot_dim: int, width: int, depth: int, heads: int, *,
                 expansion: int = 4, gated: bool = False, dropout: float = 0, smooth: bool = False) -> None:
        super().__init__()
        self.side, self.width, self.drop = side, width, nn.Dropout(dropout)
        self.places = nn.Parameter(nn.init.trunc_normal_(torch.empty(side * side, width)))
        if smooth:
            self.places.data = smooth_places(side, width)
        self.read_slots = nn.Linear(slot_dim, width, bias=False)
        self.blocks = nn.ModuleList()
        for index in range(depth):
            feed_forward = (gated_mlp if gated else mlp)(width, expansion * width, width)
            self.blocks.append(block := TransformerBlock(width, heads, feed_forward, dropout, first=index == 0))
            start_as_released(block)
            for branch in block.among_cells.out, block.to_slots.out, block.mlp[-1]:
                branch.weight.data *= (3 * depth) ** -0.5  # the sum of all branches starts at unit size
        self.out = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, outputs))

    def forward(self, tokens: Tensor, slots: Tensor) -> Tensor:
        x, slots = self.drop(tokens + self.places[: tokens.shape[1]]), self.read_slots(slots)  # (B, T, C), (B, K, C)
        for block in self.blocks:
            x = block(x, slots)
        return self.out(x).float()                                          # (B, T, outputs)


class Surrogate(nn.Module):
    """D_psi draws latents in one pass. It is blurrier than diffusion, but a gradient can cross it."""

    def __init__(self, transformer: Transformer, smooth: bool = False) -> None:
        super().__init__()
        self.transformer = transformer
        # Every cell starts as this one token, so only its place and the slots can tell it what to draw.
        self.mask_token = nn.Parameter(torch.randn(transformer.width) * (not smooth))

    def forward(self, slots: Tensor) -> Tensor:
        side = self.transformer.side
        return as_image(self.transformer(self.mask_token.expand(len(slots), side * side, -1), slots), side)


class PatchDenoiser(nn.Module):
    """The same transformer as a denoiser, given the noisy cells instead of a blank token."""

    def __init__(self, transformer: Transformer, channels: int) -> None:
        super().__init__()
        self.transformer = transformer
        self.read_cells, self.read_time = nn.Linear(channels, transformer.width), nn.Linear(16, transformer.width)

    def forward(self, noisy: Tensor, t: Tensor, slots: Tensor) -> Tensor:
        time = self.read_time(torch.cat(waves(t / 100, 8), dim=1))          # (B, C)
        return as_image(self.transformer(self.read_cells(as_tokens(noisy)) + time[:, None], slots), noisy.shape[2])


class Waves(nn.Module):
    """A Fourier basis of J plane waves, whose frequencies learn.

    The prior can merge two halves only if one slot can hold the whole object. The paper's networks learn that in
    days. For `quick` to learn it in minutes, its slots describe, and its surrogate draws, in waves about a centre.
    """

    points: Tensor
    RATE = 77.5  # frequencies are stored this much smaller, so that Adam's small steps can move them

    def __init__(self, count: int, side: int) -> None:
        super().__init__()
        # A golden-angle spiral spreads them over all directions, up to a period of a tenth of the image.
        index = torch.arange(count) + 0.5
        self.frequencies = nn.Parameter(torch.view_as_real(torch.polar(
            29.45 / self.RATE * (index / count) ** 0.75, 0.618034 * math.pi * index)).T.contiguous())  # (2, J)
        self.register_buffer("points", grid(side), persistent=False)

    def forward(self, points: Tensor) -> Tensor:
        with float32(points):
            phases = points @ (self.RATE * self.frequencies)
            return torch.cat([phases.cos(), phases.sin()], dim=-1)          # (..., 2J)

    def moved(self, amplitudes: Tensor, by: Tensor) -> Tensor:
        """The shift theorem: moving a picture (B, K, C, 2J) `by` (B, K, 2) turns the phase of each of its waves."""
        (a, b), (cos, sin) = amplitudes.float().chunk(2, dim=-1), self(by[:, :, None]).chunk(2, dim=-1)
        return torch.cat([a * cos - b * sin, a * sin + b * cos], dim=-1)


class FourierSummary(nn.Module):
    """Adds to each slot its centre, and the Fourier transform of what it attends to: a mean has no outline."""

    def __init__(self, count: int, side: int, dim: int) -> None:
        super().__init__()
        self.side, self.waves = side, Waves(count, side)
        self.projection = nn.Parameter(torch.zeros(4 * 2 * count, dim))
        self.learns = True  # until --waves-start it stays zero: with it from the start, the slots tile the image

    def forward(self, slots: Tensor, attention: Tensor, image: Tensor) -> Tensor:
        with float32(slots):
            weights = attention / attention.sum(dim=2, keepdim=True)        # (B, K, N)
            colours = F.avg_pool2d(image, image.shape[2] // self.side).flatten(2)  # (B, 3, N)
            centre, mean = weights @ self.waves.points, weights @ colours.mT       # (B, K, 2), (B, K, 3)
            # Three planes hold the colours' departures from their mean, and a fourth the attention itself.
            planes = weights[:, :, None] * F.pad(4 * (colours[:, None] - mean[..., None]), (0, 0, 0, 1), value=1)
        amplitudes = self.waves.moved(planes @ self.waves(self.waves.points), -centre)  # (B, K, 4, 2J)
        slots = slots + self.learns * (amplitudes.flatten(2) @ self.projection)
        return torch.cat([2 * centre, slots[..., 2:]], dim=2)               # (B, K, D)


class FourierSurrogate(nn.Module):
    """The `quick` preset's D_psi: each slot draws a score and a colour in waves, and the pixels attend to them."""

    damping: Tensor

    def __init__(self, count: int, size: int, dim: int, hidden: int) -> None:
        super().__init__()
        self.size, self.waves = size, Waves(count, size)
        self.mlp = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, hidden), nn.GELU(), nn.Linear(hidden, hidden),
                                 nn.GELU())
        self.amplitudes, self.level = nn.Parameter(0.02 * torch.randn(hidden, 4 * 2 * count)), nn.Linear(hidden, 4)
        # As in natural images, fast waves start weaker.
        damping = (1 + (10 * self.waves.frequencies.detach().norm(dim=0)).square()).rsqrt()
        self.register_buffer("damping", damping.repeat(2))

    def forward(self, slots: Tensor) -> Tensor:
        h = self.mlp(slots)                                                 # (B, K, hidden)
        amplitudes = self.waves.moved(self.damping * (h @ self.amplitudes).unflatten(2, (4, -1)), slots[..., :2] / 2)
        planes = amplitudes @ self.waves(self.waves.points).T + self.level(h)[..., None]  # (B, K, 4, H W)
        picture = (planes[:, :, :1].float().softmax(dim=1) * planes[:, :, 1:]).sum(dim=1)  # (B, 3, H W)
        return F.pixel_unshuffle(picture.unflatten(2, (self.size, -1)), 4)  # as `Patches` would encode it


class Model(nn.Module):
    """All that is learned. LSD is this without the surrogate."""

    def __init__(self, encoder: SlotEncoder, diffusion: Diffusion, surrogate: nn.Module | None) -> None:
        super().__init__()
        self.encoder, self.diffusion, self.surrogate = encoder, diffusion, surrogate

    def sample(self, slots: Tensor, shape: tuple[int, int, int]) -> Tensor:
        return self.diffusion.sample(slots, shape)                          # latents (B, *shape)


# ------------------------------------------------------------------------------------------------
# Settings


@dataclass
class Config(MachineSettings):
    """Every field is a flag. The defaults are the paper's L2C on CLEVRTex."""

    dataset: str = "clevrtex"                    # one of those that `python data.py --help` lists
    model: Literal["l2c", "lsd"] = "l2c"         # lsd is the baseline: the denoising loss alone
    preset: Literal["paper", "quick"] = "paper"  # by default paper on CUDA, and quick on anything else
    source: Literal["official", "generated", "own"] = "official"  # given a choice, quick takes generated
    split: str = "train"        # what to train on; `all` trains and scores on whatever the files hold
    seed: int = 0               # of the first weights, the batches and the noise
    vae: str = ""               # the VAE's .safetensors file; by default it is downloaded

    size: int = 128             # the side of an image
    slots: int = 11             # K; by default the dataset's. Figure 3a: 11 to 17
    dim: int = 192              # D
    iterations: int = 7         # of slot attention
    implicit: bool = True       # differentiate only the last iteration
    backbone: Literal["unet", "cnn", "small"] = "unet"  # Figure 3b: unet or cnn
    backbone_width: int = 128   # channels of its first level
    features: int = 192         # channels that it hands to slot attention
    stride: int = 2             # pixels from one feature to the next
    space: Literal["latent", "pixel"] = "latent"        # what the decoders draw
    denoiser: Literal["unet", "small", "transformer"] = "unet"  # transformer: as the surrogate, and of its depth
    denoiser_width: int = 192   # Figure 3c: 192, 256, 320 or 384
    predict: Literal["noise", "clean"] = "noise"        # what the denoiser names
    width: int = 384            # of the surrogate
    depth: int = 8              # its blocks
    heads: int = 8              # of its attention
    expansion: int = 4          # of its MLPs
    gated: bool = False         # give them GEGLU instead of ReLU
    dropout: float = 0.1        # in the surrogate
    smooth_places: bool = False  # start the transformers' position vectors as waves, not noise
    waves: int = 0              # if not 0, slots describe and the surrogate draws in so many Fourier waves
    waves_start: int = 0        # the step from which slots learn to describe in waves
    low_noise_weight: float = 1.0  # with --predict clean, the most that a low noise level counts in L_Diff

    diffusion: float = 1.0      # lambda_Diff of Eq. 9
    recon: float = 1.0          # lambda_Recon
    prior: float = 1.0          # lambda_Prior; Table 2: 0 or 1
    reg: float = 0.25           # lambda_Reg; Table 2: 0 or 0.25
    share_init: bool = True     # a pair's slots start from the same noise; Table 2: on or off
    mixing: Literal["index", "random"] = "index"  # each slot from one image or the other, or any K of the 2K
    compose_start: int = 0      # the step from which the prior and the regulariser count
    prior_lowest: int = 20      # the noise levels, of 1000, at which the prior judges: from here
    prior_highest: int = 500    # to just below here
    prior_group: int = 16       # composites that share one level: the released code's batch on each GPU

    steps: int = 200_000        # also stretches warm-up, cool-down and compose-start
    batch_size: int = 64        # over all processes; even, as images come in pairs
    lr: float = 1e-4            # Adam's learning rate
    beta2: float = 0.999        # Adam's memory of the gradient's size
    muon_lr: float = 0.0        # if not 0, Muon trains the weight matrices
    warmup: int = 0             # steps over which the learning rate rises
    cooldown: int = 0           # last steps, over which it falls to 0
    clip: float = 5.0           # the gradient's largest norm


# Ours. docs/results.md gives the reason for each change.
QUICK = dict(
    size=32, dim=64, backbone="small", backbone_width=32, features=32, stride=1, waves=96, waves_start=1500,
    space="pixel", denoiser="small", denoiser_width=64, predict="clean", low_noise_weight=4.0,
    width=64, depth=2, heads=4, expansion=2, gated=True, dropout=0.0, smooth_places=True,
    reg=1.0, compose_start=2500, prior=1.5, prior_group=1,
    steps=4000, batch_size=16, lr=1.5e-3, beta2=0.99, muon_lr=2e-3, warmup=100, cooldown=1500, clip=1.0)
DURATIONS = "warmup", "cooldown", "waves_start", "compose_start"  # --steps stretches them


def latent_shape(c: Config) -> tuple[int, int, int]:
    """The latents' channels and side, and the pixels along one cell."""
    return (4, c.size // 8, 8) if c.space == "latent" else (48, c.size // 4, 4)


def check(c: Config) -> None:
    """Refuse settings with which the encoder or the transformer cannot be built."""
    cli.require_positive(c, "size", "slots", "dim", "iterations", "backbone_width", "features", "stride", "width",
                         "denoiser_width", "depth", "heads", "expansion", "prior_group", "steps", "batch_size",
                         "lr", "clip", "low_noise_weight")
    multiple = math.lcm(latent_shape(c)[2], c.stride * (8 if c.backbone == "unet" else 1))  # a U-Net halves 3 times
    cli.refuse(
        (c.size % multiple, f"--size must be a multiple of {multiple} for this model"),
        (c.backbone == "small" and c.stride > 2, "--stride must be 1 or 2 for the small backbone"),
        (c.backbone == "unet" and c.backbone_width % 32, "--backbone-width must be a multiple of 32"),
        (c.width % (2 * c.heads), "--width must be a multiple of twice --heads"),
        (not c.prior_lowest < c.prior_highest <= LEVELS, "--prior-highest must be above --prior-lowest, up to 1000"),
        (max(c.dropout, c.beta2) >= 1, "--dropout and --beta2 must be less than 1"))


def preset_for(given: dict[str, Any]) -> dict[str, Any]:
    preset = data.basics(given)  # dataset, preset, source, size and slots
    preset |= QUICK if preset["preset"] == "quick" else {"size": 128}
    if preset["preset"] == "quick" and given.get("space") == "latent":  # quick's own decoders draw pixels
        preset |= dict(waves=0, denoiser="transformer")
    if preset["preset"] == "quick" and preset["dataset"] == "textured":  # as in the paper, some slots are spare
        preset["slots"] = 7
    if given.get("backbone") == "cnn" and preset["preset"] == "paper":
        preset["features"] = 384
    return preset


def configure(given: dict[str, Any]) -> Config:
    """The settings of a run, from the flags that were given."""
    preset = preset_for(given)
    if given.get("model") == "lsd":
        preset |= dict(recon=0.0, prior=0.0, reg=0.0, share_init=False)

    c: Config = cli.settle(Config, preset, given, DURATIONS)
    check(c)
    _, side, cell = latent_shape(c)
    multiple = {"unet": 32, "small": 4, "transformer": 2 * c.heads}[c.denoiser]
    cli.refuse(
        (c.space == "latent" and (c.waves or c.denoiser == "small"), "--waves and --denoiser small need --space pixel"),
        (c.denoiser == "small" and c.predict == "noise", "--denoiser small needs --predict clean"),
        (c.batch_size % 2, "--batch-size must be even, as images come in pairs"),
        (c.denoiser == "unet" and side % 8, f"--size must be a multiple of {8 * cell} for this model"),
        (c.denoiser_width % multiple, f"--denoiser-width must be a multiple of {multiple}"),
        (c.model == "lsd" and (c.recon or c.prior or c.reg), "lsd has no surrogate, so no --recon, --prior or --reg"),
        (c.model == "l2c" and not c.recon, "--recon 0 leaves the surrogate untrained; did you mean --model lsd?"))
    data.enough_slots(c, given)
    return c


def build_encoder(c: Config) -> SlotEncoder:
    width, side = c.backbone_width, c.size // c.stride
    backbone: nn.Module
    if c.backbone == "small":
        backbone = SmallUNet(width, c.features, c.stride)
    else:
        backbone = nn.Sequential(
            nn.Conv2d(3, width, c.stride, c.stride),
            UNet(width, c.features, [width, width, 2 * width, 4 * width], side) if c.backbone == "unet"
            else cnn_backbone(width, c.features))
    return SlotEncoder(backbone, c.features, side, c.dim, c.iterations, c.implicit,
                       FourierSummary(c.waves, side, c.dim) if c.waves else None)


def build_transformer(c: Config, width: int, outputs: int, dropout: float = 0) -> Transformer:
    return Transformer(latent_shape(c)[1], outputs, c.dim, width, c.depth, c.heads,
                       expansion=c.expansion, gated=c.gated, dropout=dropout, smooth=c.smooth_places)


def build_surrogate(c: Config) -> nn.Module:
    if c.waves:
        return FourierSurrogate(c.waves, c.size, c.dim, c.expansion * c.width)
    return Surrogate(build_transformer(c, c.width, latent_shape(c)[0], c.dropout), c.smooth_places)


def build(c: Config) -> Model:
    channels, side, _ = latent_shape(c)
    encoder, base = build_encoder(c), c.denoiser_width
    denoiser = (UNet(channels, channels, [base, 2 * base, 4 * base, 4 * base], side, c.dim) if c.denoiser == "unet"
                else SmallDenoiser(base, side, c.dim) if c.denoiser == "small"
                else PatchDenoiser(build_transformer(c, base, channels), channels))
    diffusion = Diffusion(denoiser, c.predict == "noise", c.low_noise_weight)
    return Model(encoder, diffusion, build_surrogate(c) if c.model == "l2c" else None)


@cache
def load_codec(space: str, path: str, device: torch.device) -> VAE | Patches:
    """Frozen, and so no part of the model or of its checkpoints."""
    if space == "pixel":
        return Patches()
    return VAE.pretrained(path).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


# ------------------------------------------------------------------------------------------------
# The four losses


class Batch(NamedTuple):
    """Everything random in one step. Each is stored as (pairs, 2, ...), so no cut can part a pair."""

    image: Tensor        # (B, 3, H, W) in [-1, 1]
    latents: Tensor      # (B, C, side, side)
    slot_noise: Tensor   # (B, K, D)
    t: Tensor            # (B,)    the noise levels, and
    noise: Tensor        #         the noise, for L_Diff
    picks: Tensor        # (B, K)  which of its own K and its partner's K slots make a composite
    prior_t: Tensor      # (B,)    the same for L_Prior
    prior_noise: Tensor


def draw_batch(c: Config, pixels: Tensor, latents: Tensor) -> Batch:
    count, device = len(pixels), pixels.device
    slot_noise = torch.randn(count, c.slots, c.dim, device=device)
    if c.share_init:
        # Section 3.1: from the same start, slot k tends to take the same role in both images (the
        # background, say). Taking each k from one image or the other then tends to give one image's
        # background. It is no promise: docs/results.md counts the composites with both, or with none.
        slot_noise[1::2] = slot_noise[::2]
    if c.mixing == "index":
        picks = torch.arange(c.slots, device=device) + c.slots * torch.randint(2, (count, c.slots), device=device)
    else:
        picks = torch.rand(count, 2 * c.slots, device=device).argsort(dim=1)[:, : c.slots]
    prior_t = torch.randint(c.prior_lowest, c.prior_highest, (count,), device=device)
    # Eq. 6 would give each composite a level of its own. The code draws one for each GPU's share.
    prior_t = prior_t[torch.arange(count, device=device) // c.prior_group]
    parts = (pixels / 127.5 - 1, latents, slot_noise, torch.randint(LEVELS, (count,), device=device),
             torch.randn_like(latents), picks, prior_t, torch.randn_like(latents))
    return Batch(*(part.unflatten(0, (-1, 2)) for part in parts))


def partner(x: Tensor) -> Tensor:
    """Swap images 0 and 1, 2 and 3, and so on."""
    return x.unflatten(0, (-1, 2)).flip(1).flatten(0, 1)


def mix(slots: Tensor, picks: Tensor) -> Tensor:
    # Eq. 5: S^c = pi(S^1, S^2). Picks from 0 to K - 1 name an image's own slots, the others its partner's.
    return torch.cat([slots, partner(slots)], dim=1).take_along_dim(picks[..., None], dim=1)  # (B, K, D)


class Losses(nn.Module):
    """All the heavy work of a step, as one module, to be compiled and shared among GPUs."""

    def __init__(self, c: Config, model: Model, codec: VAE | Patches) -> None:
        super().__init__()
        self.c, self.model, self.codec = c, model, codec

    def forward(self, *pairs: Tensor, compose: bool = True) -> dict[str, Tensor]:
        """The parts of a Batch give each loss by name. Without `compose`, the last two are zero."""
        batch, model = Batch(*(part.flatten(0, 1) for part in pairs)), self.model

        # Eq. 1: L_AE = d(x, D(E(x))). This is the auto-encoding path, through both decoders.
        slots, attention = model.encoder(batch.image, batch.slot_noise)     # (B, K, D), (B, K, N)
        losses = {"diffusion": model.diffusion.loss(batch.latents, batch.t, batch.noise, slots)}
        if model.surrogate is None:
            return losses
        # Eq. 7: L_Recon = |D_psi(S) - x|^2, where x is the image's latents.
        losses["recon"] = F.mse_loss(model.surrogate(slots), batch.latents)

        # The composition path. The surrogate's weights are detached: if it could learn to tidy up a
        # bad mixture, the encoder would never have to make a good one.
        wanted = [name for name in ("prior", "reg") if getattr(self.c, name)]
        if not (compose and wanted):
            return losses | {name: slots.new_zeros(()) for name in wanted}
        mixed = mix(slots, batch.picks)
        frozen = {name: weight.detach() for name, weight in model.surrogate.named_parameters()}
        composite = torch.func.functional_call(model.surrogate, frozen, mixed if self.c.prior else mixed.detach())
        if self.c.prior:
            losses["prior"] = self.prior(composite, mixed, batch)
        if self.c.reg:
            losses["reg"] = self.regulariser(composite, attention, batch)
        return losses

    def prior(self, composite: Tensor, mixed: Tensor, batch: Batch) -> Tensor:
        """Add noise to the composite, let the denoiser repair it, and pull it towards the repair.

        The value is no likelihood: an empty scene is the easiest to repair, and scores best. Only the gradient matters.
        """
        diffusion = self.model.diffusion
        with torch.no_grad():  # score distillation (Poole et al. 2022): nothing flows through the judge
            noisy = diffusion.add_noise(composite, batch.prior_t, batch.prior_noise)
            repaired = diffusion.guess_clean(noisy, batch.prior_t, mixed)
        # Eq. 6 gives only a gradient, w(t) (D(x_t, t, S^c) - noise) with w = sigma^2. This loss has
        # that gradient, because composite - repaired = (sigma / signal) (D - noise).
        signal, sigma = diffusion.amplitudes(batch.prior_t)
        return (0.5 * signal * sigma * (composite - repaired).square()).mean()

    def regulariser(self, composite: Tensor, attention: Tensor, batch: Batch) -> Tensor:
        """Where the composite looks like this image, the attention should belong to the slots it kept."""
        with torch.no_grad():
            picture = self.codec.decode(composite).float()                  # (B, 3, H, W)
            # Pooling an error to the attention's size equals enlarging the attention to the error's.
            own, other = (F.avg_pool2d((picture - image).square().mean(dim=1, keepdim=True), self.c.stride).flatten(1)
                          for image in (batch.image, partner(batch.image)))  # (B, N) each
        kept = (batch.picks[:, :, None] == torch.arange(self.c.slots, device=attention.device)).any(dim=1)  # (B, K)
        mask = (attention * kept[..., None]).sum(dim=1)                     # (B, N)
        # Eq. 8: L_Reg = A^1 sg(|x^1 - x^c|^2) + A^2 sg(|x^2 - x^c|^2). It reads as if A^2 were the
        # second image's attention. In the code that made the tables it is 1 - A^1, and so it is here.
        return (mask * own + (1 - mask) * other).mean()


# ------------------------------------------------------------------------------------------------
# Looking at a model, during training and after it. `pixels` are uint8 images (B, 3, H, W).


def encode(c: Config, model: Model, pixels: Tensor, shared: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    """The images in [0, 1], their slots, and their attention (B, K, side, side)."""
    image = pixels.to(model.encoder.points.device) / 255
    noise = torch.randn(1 if shared else len(image), c.slots, c.dim).to(image.device).expand(len(image), -1, -1)
    slots, attention = model.encoder(2 * image - 1, noise)
    return image, slots, attention.unflatten(2, (model.encoder.side, -1))


def to_pixels(c: Config, latents: Tensor) -> Tensor:
    """Images (B, 3, H, W) in [0, 1]."""
    return (load_codec(c.space, c.vae, latents.device).decode(latents).float().clamp(-1, 1) + 1) / 2


def sample(c: Config, model: Model, slots: Tensor) -> Tensor:
    channels, side, _ = latent_shape(c)
    return to_pixels(c, model.sample(slots, (channels, side, side)))


def read(c: Config, model: Model, pixels: Tensor, reconstruct: bool = False) -> metrics.Reading:
    """Neither decoder makes masks, so the encoder's last attention is what gets scored."""
    image, slots, attention = encode(c, model, pixels)
    if not (model.surrogate and reconstruct):
        return metrics.Reading(attention, slots, None)
    error = (to_pixels(c, model.surrogate(slots)) - image).square().mean(dim=(1, 2, 3))
    return metrics.Reading(attention, slots, error)


def score(run: commands.Trained, scenes: data.Scenes) -> dict[str, Any]:
    scores = metrics.score(partial(read, run.config, run.model, reconstruct=True), scenes)
    return metrics.describe(run, scenes, "attention") | scores


@torch.no_grad()
def draw(c: Config, model: Model, pixels: Tensor) -> Image.Image:
    """For four images: both reconstructions, a composite, and what each slot attends to."""
    image, slots, attention = encode(c, model, pixels[torch.arange(4) % len(pixels)], shared=True)
    k = torch.arange(c.slots, device=slots.device)
    mixed = mix(slots, (k + c.slots * (k % 2)).expand(4, -1))  # the even slots of each, the odd ones of its partner
    pictures = {"image": image, "sampled": sample(c, model, slots)}
    if model.surrogate:
        pictures["surrogate"] = to_pixels(c, model.surrogate(slots))
    pictures["composite"] = to_pixels(c, model.surrogate(mixed)) if model.surrogate else sample(c, model, mixed)
    tiles = {name: picture.permute(0, 2, 3, 1) for name, picture in pictures.items()}
    return figures.by_column(tiles | figures.slot_columns(tiles["image"][:, None], F.interpolate(attention, c.size)))


# With these parts, support/commands.py provides the flags, `eval` and `segment`.
SCRIPT = commands.Script("l2c.py", Config, configure, build, data.for_run, read, score)

# ------------------------------------------------------------------------------------------------
# Training


def training_data(c: Config, scenes: data.Scenes, machine: Machine) -> Callable[[int], tuple[Tensor, Tensor]]:
    """A function from the step to its batch: uint8 images (B, 3, H, W) and their latents (B, C, side, side)."""
    codec = load_codec(c.space, c.vae, machine.device)
    stored = [data.cached_latents(scenes, codec, machine.device)] if isinstance(codec, VAE) else []
    batches = data.Batches([scenes.images, *stored], c.batch_size, c.seed, machine)

    def batch_of(step: int) -> tuple[Tensor, Tensor]:
        pixels, *latents = batches(step)
        return pixels, latents[0] if latents else codec.encode(pixels / 127.5 - 1)

    return batch_of


def schedule(c: Config, step: int) -> float:
    """The learning rate, as a share of its peak: constant in the paper, and up, level and down in `quick`."""
    return min(1, step / max(1, c.warmup), (c.steps + 1 - step) / max(1, c.cooldown))


def total(c: Config, losses: dict[str, Tensor]) -> Tensor:
    # Eq. 9: each loss times its lambda, which is the setting of the same name.
    return torch.stack([getattr(c, name) * value for name, value in losses.items()]).sum()


def save(c: Config, model: Model, run: Run, validation: data.Scenes) -> None:
    """A checkpoint and a picture; and now and then, scores on the validation scenes."""
    model.eval()
    if run.time_to_validate():
        run.validated(metrics.score(partial(read, c, model), validation.first(512)))
    with run.machine.autocast():
        run.save(draw(c, model, validation.images))
    model.train()


def train(c: Config) -> None:
    machine = Machine(c)   # the device, the precision, and this process's pieces of each batch
    run = Run(c, machine)  # the folder: log, pictures and checkpoints
    scenes, validation, test = data.for_training(c)
    batches, codec = training_data(c, scenes, machine), load_codec(c.space, c.vae, machine.device)
    torch.manual_seed(c.seed)
    model = machine.place(build(c))
    optimisers = optimiser.build(model, c.lr, c.muon_lr, c.beta2)
    # The same module, compiled and shared among GPUs. A trial batch shows how many pairs fit in memory.
    compute = machine.prepare(Losses(c, model, codec), c.batch_size // 2, list(draw_batch(c, *batches(1))))
    run.restore(model, optimisers, scenes.fingerprint)  # if the folder holds a checkpoint, go on from it

    for step in run.steps():  # each step seeds itself, so a resumed run draws the same noise
        batch = draw_batch(c, *batches(step))
        if model.encoder.summary:
            model.encoder.summary.learns = step > c.waves_start
        for cut, weight in machine.pieces():  # the whole batch, with weight 1, unless it is too large for the memory
            with machine.autocast():
                losses = compute(*(part[cut] for part in batch), compose=step >= c.compose_start)
            loss = total(c, losses)
            machine.backward(weight * loss)
            run.add(weight, loss=loss, **losses)
        machine.clip(optimisers, c.clip)
        machine.step(optimisers, schedule(c, step))

        run.log()
        if run.time_to_save():
            save(c, model, run, validation)

    SCRIPT.finish(run, test)


# ------------------------------------------------------------------------------------------------
# The paper's experiments on a trained model


def probe(script: commands.Script, parser: cli.Parser) -> None:
    """Predict each object's position, shape and material from its slot (Table 4)."""
    commands.add_data_flags(parser)
    args = parser.parse_args()
    run = script.open(args)
    scenes = data.for_run(run.config, args)
    slots, known = metrics.objects(partial(read, run.config, run.model), scenes, one_to_one=True)
    # B.6 gives only the matching and the MLP. The rest follows LSD's code: the position is that in
    # the image, scaled to [-1, 1], and 83% of the held-out objects train the probe.
    labels: dict[str, Tensor] = {name: known[name] for name in ("shape", "material") if name in known}
    position = known.get("pixel_coords", known.get("position"))
    if position is None and "x" in known:
        position = torch.stack([known["x"], known["y"]], dim=1)
    if position is not None:
        low, high = position[:, :2].aminmax(dim=0)
        labels["position"] = 2 * (position[:, :2] - low) / (high - low).clamp(min=1e-9) - 1
    train = int(0.83 * len(slots))
    probes = {name: metrics.probe(metrics.L2C_PROBE, slots, values, train) for name, values in labels.items()}
    reports.publish(args, metrics.describe(run, scenes, "attention") | {"probes": probes})


def largest_object(attention: Tensor) -> tuple[int, list[int]]:
    """Of one image's attention (K, h, w): the largest compact slot, and the slots that lie elsewhere."""
    attention, points = attention.flatten(1), grid(attention.shape[1]).to(attention.device)
    weights = F.normalize(attention, p=1, dim=1)                            # (K, N)
    variance = (weights @ points.square() - (weights @ points).square()).sum(dim=1)  # the whole image's is 2 / 3
    slot = int((attention.square().sum(dim=1) * (variance < 0.2)).argmax())
    # A spare slot often holds a copy of an object, which would stay behind as a ghost.
    return slot, (F.cosine_similarity(attention, attention[slot]) < 0.5).nonzero()[:, 0].tolist()


def two_scenes(script: commands.Script, parser: cli.Parser) -> tuple[Any, commands.Trained, Tensor]:
    """The arguments, the run, and the images A and B."""
    commands.add_data_flags(parser, draws=True)
    parser.add_argument("--scenes", nargs=2, type=cli.whole, default=[0, 1], metavar="N", help="the scenes A and B")
    parser.add_argument("--images", nargs=2, type=Path, metavar="FILE", help="two image files instead")
    args = parser.parse_args()
    run = script.open(args)
    torch.manual_seed(0)  # so that the numbers in one picture hold for the next
    if args.images:
        return args, run, torch.cat([segment.model_input(segment.read_photo(p), run.config.size) for p in args.images])
    return args, run, commands.pick_scenes(data.for_run(run.config, args), args.scenes)


@torch.no_grad()
def judge(script: commands.Script, parser: cli.Parser) -> None:
    """Draw the prior at work, on good mixtures of two scenes and on bad ones (Eq. 6)."""
    args, run, pixels = two_scenes(script, parser)
    c, model = run.config, run.model
    if not model.surrogate:
        raise UserError("this model has no surrogate to draw a composite; use a run of l2c")
    image, (a, b), attention = encode(c, model, pixels, shared=True)
    (_, a_rest), (slot, b_rest) = map(largest_object, attention)

    # Good slots hold no halves, so one is made: erase the right half of B's object, and encode B again.
    mask = F.interpolate(attention[1:, slot, None], c.size)                 # (1, 1, H, W)
    columns = torch.arange(c.size, device=mask.device)
    erased = (F.max_pool2d(mask, 3, 1, 1) > 0.1) & (columns > (mask * columns).sum() / mask.sum())
    without = to_pixels(c, model.surrogate(b[None, b_rest]))
    _, (halves,), (where,) = encode(c, model, 255 * without.where(erased, image[1:]))
    half = F.cosine_similarity(where.flatten(1), F.interpolate(mask * ~erased, where.shape[1]).flatten()).argmax()
    backgrounds = attention.sum(dim=(2, 3)).argmax(dim=1)
    mixtures = {"A's own slots": a, "a whole object": torch.cat([a[a_rest], b[slot, None]]),
                "half an object": torch.cat([a[a_rest], halves[half, None]]),
                "two backgrounds": torch.cat([a, b[backgrounds[1], None]])}

    # One repair is mostly luck. The gradient adds up over many steps, so the pull is a mean of 32.
    t, rows = torch.linspace(c.prior_highest - 1, c.prior_lowest, 32, device=a.device).long(), []
    for slots in mixtures.values():
        composite = model.surrogate(slots[None])
        noisy = model.diffusion.add_noise(composite, t, torch.randn(32, *composite.shape[1:]).to(a.device))
        repair = model.diffusion.guess_clean(noisy, t, slots.expand(32, -1, -1)).mean(dim=0, keepdim=True)
        before, noised, after = to_pixels(c, torch.cat([composite, noisy[16:17], repair])).permute(0, 2, 3, 1)
        rows.append([before, noised, after, 0.5 + 3 * (after - before)])
    path = commands.picture_folder(args) / "judge.png"
    figures.save(figures.sheet(rows, ["composite", "noised", "repair", "pull, x 3"], list(mixtures)), path)
    print(path)


@torch.no_grad()
def compose(script: commands.Script, parser: cli.Parser) -> None:
    """Draw a scene from chosen slots of two others, A and B (Figure 4).

    The picture numbers the slots. With no choice given, B's largest object replaces A's.
    """
    numbers: dict[str, Any] = dict(type=cli.whole, metavar="N")
    parser.add_argument("--take", nargs="*", help="slots of A to start from; by default all", **numbers)
    parser.add_argument("--drop", nargs="+", default=[], help="slots of A to leave out", **numbers)
    parser.add_argument("--add", nargs="+", default=[], help="slots of B to put in", **numbers)
    args, run, pixels = two_scenes(script, parser)
    c, model = run.config, run.model
    image, slots, attention = encode(c, model, pixels, shared=True)

    if args.take is None and not args.drop and not args.add:
        args.take, args.add = largest_object(attention[0])[1], [largest_object(attention[1])[0]]
    take = list(range(c.slots)) if args.take is None else args.take
    chosen = [(0, k) for k in take if k not in args.drop] + [(1, k) for k in args.add]
    if not chosen or max(take + args.drop + args.add) >= c.slots:
        raise UserError(f"choose at least one slot, by its number from 0 to {c.slots - 1}")
    # Cross-attention reads a set, so the denoiser takes any number of slots.
    composite = sample(c, model, torch.stack([slots[at] for at in chosen])[None])[0].permute(1, 2, 0)

    tiles, drawn = image.permute(0, 2, 3, 1), sample(c, model, slots).permute(0, 2, 3, 1)
    parts = figures.cut_out(tiles[:, None], F.interpolate(attention, c.size))
    rows = [[tiles[i], drawn[i], *parts[i]] for i in (0, 1)] + [[torch.ones_like(composite), composite]]
    names = ["A", "B", " ".join(f"{'AB'[i]}{k}" for i, k in chosen)]
    path = commands.picture_folder(args) / "compose.png"
    figures.save(figures.sheet(rows, ["image", "from its slots", *(f"slot {k}" for k in range(c.slots))], names), path)
    print(f"{names[2]}: {path}")


if __name__ == "__main__":
    commands.main(SCRIPT, train, probe=probe, compose=compose, judge=judge)
