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
    l2c.load("pretrained/l2c-textured")(images)           in Python: masks and slots

Shapes:  B images   K slots   D numbers a slot   N feature positions   T latent cells   C channels
"""

import math
import sys
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

if __name__ == "__main__":  # `python -m` looks in the working folder first, which may have a `data` of its own
    sys.path.insert(0, str(Path(__file__).parent))

import data
import diffusion_decoder as blocks
import metrics
from diffusion_decoder import LEVELS, VAE, Diffusion, Patches, Transformer, UNet, as_image, as_tokens
from slot_attention import PositionEmbedding, SlotAttention, float32, grid, mlp
from support.datasets import sources
from support.interface import cli, figures, reports, segment
from support.training import FromRun, Machine, Recipe, Run, adam, inherited, learned, read_config, refuse, resized
from support.training.machine import placed

# ------------------------------------------------------------------------------------------------
# The model


class SlotEncoder(nn.Module):
    """E_theta: a backbone, a position embedding, and Slot Attention as in slot_attention.py."""

    points: Tensor
    code: PositionEmbedding | None

    def __init__(self, backbone: nn.Module, channels: int, side: int, dim: int, iterations: int,
                 implicit: bool, summary: FourierSummary | None = None) -> None:
        super().__init__()
        self.backbone, self.side, self.summary = backbone, side, summary
        self.code, self.mlp = PositionEmbedding(channels), mlp(channels, channels, channels)
        self.attention = SlotAttention(channels, dim, iterations, hidden=dim, bias=False, implicit=implicit)
        self.register_buffer("points", grid(side), persistent=False)
        blocks.start_as_released(nn.ModuleList([self.mlp, self.attention]))
        nn.init.xavier_uniform_(self.attention.mean)
        nn.init.orthogonal_(self.attention.update.from_slot.weight)

    def forward(self, image: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        features = as_tokens(self.backbone(image))                          # (B, N, C)
        features = self.mlp(features + self.code(self.points).to(features.dtype) if self.code else features)
        # Eq. 2: A = softmax over slots of k(z) q(S)^T / sqrt(D).  Eq. 3: S <- GRU(S, mean of v(z) under A).
        slots, attention = self.attention(features, noise)                  # (B, K, D), (B, K, N)
        return self.summary(slots, attention, image) if self.summary else slots, attention


class Surrogate(nn.Module):
    """D_psi draws latents in one pass. It is blurrier than diffusion, but a gradient can cross it."""

    def __init__(self, transformer: Transformer, smooth: bool = False) -> None:
        super().__init__()
        self.transformer = transformer
        # Every cell starts as this one token, so only its position and the slots can tell it what to draw.
        self.mask_token = nn.Parameter(torch.randn(transformer.width) * (not smooth))

    def forward(self, slots: Tensor) -> Tensor:
        side = self.transformer.side
        return as_image(self.transformer(self.mask_token.expand(len(slots), side * side, -1), slots), side)


class Model(nn.Module):
    """All that is learned. LSD is this without the surrogate."""

    def __init__(self, encoder: SlotEncoder, diffusion: Diffusion, surrogate: nn.Module | None) -> None:
        super().__init__()
        self.encoder, self.diffusion, self.surrogate = encoder, diffusion, surrogate

    def sample(self, slots: Tensor, shape: tuple[int, int, int]) -> Tensor:
        return self.diffusion.sample(slots, shape)                          # latents (B, *shape)

    def loss(self, latents: Tensor, slots: Tensor) -> Tensor:
        """For validation: L_Diff, over evenly spread noise levels."""
        t = torch.linspace(0, LEVELS - 1, len(slots), device=slots.device).long()
        return self.diffusion.loss(latents, t, torch.randn_like(latents), slots)


# ------------------------------------------------------------------------------------------------
# The four losses


class Batch(NamedTuple):
    """Everything random in one step. Each is stored as (pairs, 2, ...), so no cut can part a pair."""

    image: Tensor        # (B, 3, H, W) in [-1, 1]
    latents: Tensor      # (B, C, side, side)
    slot_noise: Tensor   # (B, K, D)
    t: Tensor            # (B,)    the noise levels of L_Diff
    noise: Tensor        #         its noise
    picks: Tensor        # (B, K)  which of its own K and its partner's K slots make a composite
    prior_t: Tensor      # (B,)    the noise levels of L_Prior
    prior_noise: Tensor  #         its noise


def partner(x: Tensor) -> Tensor:
    """Swap images 0 and 1, 2 and 3, and so on."""
    return x.unflatten(0, (-1, 2)).flip(1).flatten(0, 1)


def mix(slots: Tensor, picks: Tensor) -> Tensor:
    # Eq. 5: S^c = pi(S^1, S^2). Picks from 0 to K - 1 name an image's own slots, the others its partner's.
    return torch.cat([slots, partner(slots)], dim=1).take_along_dim(picks[..., None], dim=1)  # (B, K, D)


class Losses(NamedTuple):
    """A loss that is switched off, or has not started, is a plain zero."""

    diffusion: Tensor | float = 0
    recon: Tensor | float = 0
    prior: Tensor | float = 0
    reg: Tensor | float = 0


class ComputeLosses(nn.Module):
    """All the heavy work of a step, as one module, to be compiled and shared among GPUs."""

    def __init__(self, c: Config, model: Model, codec: VAE | Patches) -> None:
        super().__init__()
        self.c, self.model, self.codec = c, model, codec

    def forward(self, *pairs: Tensor, compose: bool = True) -> Losses:
        c, model, batch = self.c, self.model, Batch(*(part.flatten(0, 1) for part in pairs))

        # Eq. 1: L_AE = d(x, D(E(x))). This is the auto-encoding path, through both decoders.
        slots, attention = model.encoder(batch.image, batch.slot_noise)     # (B, K, D), (B, K, N)
        diffusion = model.diffusion.loss(batch.latents, batch.t, batch.noise, slots) if c.diffusion else 0  # Eq. 4
        if model.surrogate is None:
            return Losses(diffusion)
        # Eq. 7: L_Recon = |D_psi(S) - x|^2, where x is the image's latents.
        recon = F.mse_loss(model.surrogate(slots), batch.latents)
        if not (compose and (c.prior or c.reg)):
            return Losses(diffusion, recon)

        # The composition path. The surrogate's weights are detached: if it could learn to tidy up a
        # bad mixture, the encoder would never have to make a good one.
        mixed = mix(slots, batch.picks)
        frozen = {name: weight.detach() for name, weight in model.surrogate.named_parameters()}
        composite = torch.func.functional_call(model.surrogate, frozen, mixed if c.prior else mixed.detach())
        return Losses(diffusion, recon, prior=self.prior(composite, mixed, batch) if c.prior else 0,
                      reg=self.regulariser(composite, attention, batch) if c.reg else 0)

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
# Settings


@dataclass
class Config(Recipe):
    """Every field is a flag. The defaults are the paper's L2C on CLEVRTex."""

    # The run
    dataset: str = "clevrtex"                    # `python data.py --help` lists the datasets.
    model: Literal["l2c", "lsd"] = "l2c"         # The baseline lsd has the denoising loss alone.
    preset: Literal["paper", "quick"] = "paper"  # The default is paper on CUDA, and quick on anything else.
    source: Literal["official", "generated", "own"] = "official"  # Given a choice, quick takes generated scenes.
    split: str = "train"        # Train on this split; `all` trains and scores on whatever the files hold.
    seed: int = 0               # The seed sets the first weights, the batches and the noise.
    vae: str = ""               # Read the VAE from this .safetensors file; by default it is downloaded.
    # The encoder
    size: int = 128             # Images are resized to this side.
    slots: int = 11             # There are K slots; the default follows the dataset. Figure 3a has 11 to 17.
    dim: int = 192              # A slot has D numbers.
    iterations: int = 7         # Slot attention runs for this many rounds.
    implicit: bool = True       # Only the last round of slot attention is differentiated.
    backbone: Literal["unet", "cnn", "small"] = "unet"  # This network makes the features; Figure 3b tries cnn.
    backbone_width: int = 128   # The backbone's first level has this many channels.
    features: int = 192         # The backbone hands this many channels to slot attention.
    stride: int = 2             # Features are this many pixels apart.
    # The decoders
    space: Literal["latent", "pixel"] = "latent"  # The decoders draw the VAE's latents, or patches of pixels.
    denoiser: Literal["unet", "small", "transformer"] = "unet"  # This network removes the noise.
    denoiser_width: int = 192   # The denoiser has this many channels; Figure 3c tries 256, 320 and 384.
    predict: Literal["noise", "clean"] = "noise"  # The denoiser predicts the noise, or the clean picture.
    width: int = 384            # The transformer that decodes slots has this many channels.
    depth: int = 8              # The transformer has this many blocks.
    heads: int = 8              # The transformer's attention has this many heads.
    expansion: int = 4          # The decoder's MLPs are this many times --width wide.
    gated: bool = False         # The transformer's MLPs use GEGLU instead of ReLU.
    dropout: float = 0.1        # The transformer has this much dropout.
    # Only for the quick preset
    smooth_places: bool = False  # The transformer's position embeddings start smooth, not as noise.
    waves: int = 0              # If this is not 0, slots describe, and the surrogate draws, in so many Fourier waves.
    waves_start: int = 0        # After this step, the slots learn to describe in waves.
    low_noise_weight: float = 1.0  # With --predict clean, low noise levels count up to this many times in L_Diff.
    # The losses
    diffusion: float = 1.0      # The denoising loss has this weight in Eq. 9.
    recon: float = 1.0          # The surrogate's reconstruction loss has this weight.
    prior: float = 1.0          # The prior has this weight; Table 2 tries 0.
    reg: float = 0.25           # The mask regulariser has this weight; Table 2 tries 0.
    share_init: bool = True     # The slots of a pair of images start from the same noise; Table 2 turns this off.
    mixing: Literal["index", "random"] = "index"  # Take each slot from one image or the other, or any K of the 2K.
    compose_start: int = 0      # The prior and the regulariser count from this step.
    prior_lowest: int = 20      # The prior's noise levels, out of 1000, start at this one.
    prior_highest: int = 500    # The prior's noise levels stay below this one.
    prior_group: int = 16       # This many composites share a noise level, as on one GPU in the released code.
    # The optimiser
    steps: int = 200_000        # Train for this many steps; the whole schedule stretches with them.
    batch_size: int = 64        # A batch has this many images, over all processes.
    lr: float = 1e-4            # This is Adam's peak learning rate.
    beta2: float = 0.999        # Adam's mean of the squared gradient decays at this rate.
    muon_lr: float = 0.0        # If this is not 0, Muon trains the weight matrices at this peak learning rate.
    warmup: int = 0             # The learning rate rises over this many steps.
    cooldown: int = 0           # The learning rate falls to 0 over this many last steps.
    clip: float = 5.0           # The gradient's norm is clipped to this.

    durations: ClassVar[tuple[str, ...]] = "warmup", "cooldown", "waves_start", "compose_start"
    architecture: ClassVar[tuple[str, ...]] = (
        "dim", "iterations", "backbone", "backbone_width", "features", "stride", "space", "denoiser", "denoiser_width",
        "predict", "width", "depth", "heads", "expansion", "gated", "smooth_places", "waves")
    positive = ("dim", "iterations", "backbone_width", "features", "stride", "width", "denoiser_width", "depth",
                "heads", "expansion", "prior_group", "low_noise_weight")


def latent_shape(c: Config) -> tuple[int, int, int]:
    """The latents' channels and side, and the pixels along one cell."""
    return (4, c.size // 8, 8) if c.space == "latent" else (48, c.size // 4, 4)


def preset(given: dict[str, Any]) -> Config:
    c = data.basics({"model": "l2c"} | given)  # dataset, model, preset, source, size and slots
    if c["preset"] == "paper":
        c |= dict(size=128, features=384 if given.get("backbone") == "cnn" else 192)
    else:
        c |= quick(c["dataset"], given.get("space", "pixel"))
    return Config.of(c | dict(recon=0.0, prior=0.0, reg=0.0, share_init=False) if c["model"] == "lsd" else c)


def check(c: Config) -> None:
    """Refuse settings with which the encoder or the transformer cannot be built."""
    multiple = math.lcm(latent_shape(c)[2], c.stride * (8 if c.backbone == "unet" else 1))  # a U-Net halves 3 times
    refuse((c.size % multiple, f"--size must be a multiple of {multiple} for this model"),
           (c.backbone == "small" and c.stride > 2, "--stride must be 1 or 2 for the small backbone"),
           (c.backbone == "unet" and c.backbone_width % 32, "--backbone-width must be a multiple of 32"),
           (c.width % (2 * c.heads), "--width must be a multiple of twice --heads"),
           (c.waves and c.dim < 3, "--waves needs a --dim of 3 or more"),
           (not c.prior_lowest < c.prior_highest <= LEVELS, "--prior-highest must be above --prior-lowest, up to 1000"),
           (max(c.dropout, c.beta2) >= 1, "--dropout and --beta2 must be less than 1"))


def configure(given: dict[str, Any]) -> Config:
    """The settings of a run, from the flags that were given."""
    given = inherited(given, Config)
    check(c := preset(given).with_flags(given))
    (_, side, cell), multiple = latent_shape(c), {"unet": 32, "small": 4, "transformer": 2 * c.heads}[c.denoiser]
    refuse((c.space == "latent" and (c.waves or c.denoiser == "small"), "--waves and --denoiser small draw pixels"),
           (c.denoiser == "small" and c.predict == "noise", "--denoiser small needs --predict clean"),
           (c.batch_size % 2, "--batch-size must be even, as images come in pairs"),
           (c.denoiser == "unet" and side % 8, f"--size must be a multiple of {8 * cell} for this model"),
           (c.denoiser_width % multiple, f"--denoiser-width must be a multiple of {multiple}"),
           (c.model == "lsd" and (c.recon or c.prior or c.reg), "lsd has no surrogate for --recon, --prior or --reg"),
           (c.model == "lsd" and not c.diffusion, "--diffusion 0 leaves lsd without a loss"),
           (c.model == "l2c" and not c.recon, "--recon 0 leaves the surrogate untrained; did you mean --model lsd?"))
    data.enough_slots(c, given)
    return c


def cnn_backbone(width: int, outputs: int) -> nn.Sequential:
    """Figure 3's weaker encoder. Its BatchNorm sees only the piece of the batch that it is given."""
    layers: list[nn.Module] = []
    for _ in range(4):
        layers += [nn.Conv2d(width, width, 5, padding=2), nn.BatchNorm2d(width), nn.ReLU()]
    return nn.Sequential(*layers, nn.Conv2d(width, outputs, 5, padding=2))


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
                else blocks.SmallDenoiser(base, side, c.dim) if c.denoiser == "small"
                else blocks.PatchDenoiser(build_transformer(c, base, channels), channels))
    diffusion = Diffusion(denoiser, c.predict == "noise", c.low_noise_weight)
    return Model(encoder, diffusion, build_surrogate(c) if c.model == "l2c" else None)


@cache
def load_codec(space: str, path: str, device: torch.device) -> VAE | Patches:
    """Frozen, and so no part of the model or of its checkpoints."""
    return Patches() if space == "pixel" else placed(VAE.pretrained(path), device)


# ------------------------------------------------------------------------------------------------
# Only for the `quick` preset: a first reading can skip this section. docs/results.md gives the reasons.


def quick(dataset: str, space: str) -> dict[str, Any]:
    c = dict(size=32, dim=64, backbone="small", backbone_width=32, features=32, stride=1, waves=96, waves_start=1500,
             space="pixel", denoiser="small", denoiser_width=64, predict="clean", low_noise_weight=4.0,
             width=64, depth=2, heads=4, expansion=2, gated=True, dropout=0.0, smooth_places=True,
             prior=1.5, reg=1.0, compose_start=2500, prior_group=1,
             steps=4000, batch_size=16, lr=1.5e-3, beta2=0.99, muon_lr=2e-3, warmup=100, cooldown=1500, clip=1.0)
    if dataset == "textured":  # as in the paper, some slots are spare
        c["slots"] = 7
    return c if space == "pixel" else c | dict(waves=0, denoiser="transformer")


class SmallUNet(nn.Module):
    """The backbone: down twice and up again, with a skip connection that is added, not concatenated."""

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

    learns: Tensor

    def __init__(self, count: int, side: int, dim: int) -> None:
        super().__init__()
        self.side, self.waves = side, Waves(count, side)
        self.projection = nn.Parameter(torch.zeros(4 * 2 * count, dim))
        # Until --waves-start the projection stays zero: with it from the start, the slots tile the image.
        self.register_buffer("learns", torch.ones(()), persistent=False)  # a plain flag would compile anew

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
    """D_psi: each slot draws a score and a colour in waves, and each pixel attends to the slots by their scores."""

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


def start_waves(c: Config, encoder: SlotEncoder, step: int) -> None:
    if encoder.summary:
        encoder.summary.learns.fill_(step > c.waves_start or bool(c.init))  # trained slots need theirs at once


# ------------------------------------------------------------------------------------------------
# Training


def training_data(c: Config, scenes: data.Scenes, machine: Machine) -> Callable[[int], list[Tensor]]:
    """A function from the step to its batch: uint8 images (B, 3, H, W) and their latents (B, C, side, side)."""
    codec = load_codec(c.space, c.vae, machine.device)
    if isinstance(codec, VAE):
        latents = cached_latents(scenes, codec, machine.device)
        return data.Batches([scenes.images, latents], c.batch_size, c.seed, machine)
    batches = data.Batches([scenes.images], c.batch_size, c.seed, machine)
    return lambda step: [pixels := batches(step)[0], codec.encode(pixels / 127.5 - 1)]


def cached_latents(scenes: data.Scenes, vae: VAE, device: torch.device) -> Tensor:
    """The VAE is frozen, so each image is encoded once, and the result is kept on disk."""
    parts = (vae.encode(pixels.to(device) / 127.5 - 1).cpu().numpy() for pixels in scenes.images.split(16))
    source = scenes.split, scenes.images.shape, scenes.fingerprint
    return torch.from_numpy(sources.computed(f"{scenes.dataset}-latents", source, vae.SHA256, parts, len(scenes)))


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


def schedule(c: Config, step: int) -> float:
    """The learning rate, as a share of its peak: constant in the paper, and up, level and down in `quick`."""
    return min(1, step / max(1, c.warmup), (c.steps + 1 - step) / max(1, c.cooldown))


def train(c: Config) -> None:
    machine = Machine(c)   # the device, the precision, and this process's pieces of each batch
    run = Run(c, machine)  # the folder: log, pictures and checkpoints
    scenes, validation, test = data.for_training(c)
    data.advise_on_photos(c)
    batches, codec = training_data(c, scenes, machine), load_codec(c.space, c.vae, machine.device)
    torch.manual_seed(c.seed)
    model, device, dtype = machine.place(build(c)), machine.device, machine.dtype
    optimiser = adam(model, c.lr, c.beta2, c.muon_lr, dtype=dtype)
    scaler = torch.GradScaler(device.type, enabled=dtype == torch.float16)  # bf16 has fp32's range, and needs none
    # This adds torch.compile and DDP, which must be told if the denoiser gets no gradient.
    compute = machine.prepare(ComputeLosses(c, model, codec), draw_batch(c, *batches(1)), not c.diffusion)
    origin = run.restore(model, [optimiser], scaler, scenes.origin)  # from the folder's checkpoint, if it has one
    trained = Trained(c, preset(c.choices()), model, origin)

    for step in run.steps():  # each step seeds itself, so a resumed run draws the same noise
        start_waves(c, model.encoder, step)
        for piece, share in machine.pieces(draw_batch(c, *batches(step))):  # one, with share 1, if the batch fits
            # No cache of cast weights: one made under no_grad would cut the gradient of a later use.
            with torch.autocast(device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False):
                losses = compute(*piece, compose=step >= c.compose_start)
            # Eq. 9
            loss = c.diffusion * losses.diffusion + c.recon * losses.recon + c.prior * losses.prior + c.reg * losses.reg
            scaler.scale(share * loss).backward()  # fp16 would round small gradients to zero
            run.add(share, loss=loss, **losses._asdict())
        scaler.unscale_(optimiser)  # so that the clip sees the true gradient
        norm = nn.utils.clip_grad_norm_(learned(optimiser), c.clip)
        for group in optimiser.param_groups:
            group["lr"] = schedule(c, step) * group["peak_lr"]
        scaler.step(optimiser)
        scaler.update()
        optimiser.zero_grad(set_to_none=False)  # CUDA graphs need the gradients to stay where they are

        run.log(norm)
        if run.time_to_save():
            save(trained, run, validation)
    if run.writes:
        run.finish(trained.eval().score(test))
        metrics.check_memorising(trained.loss, scenes.images, validation.images)


def save(model: Trained, run: Run, validation: data.Scenes) -> None:
    """A checkpoint and a picture; and now and then, scores on the validation scenes."""
    model.eval()
    if run.time_to_validate():
        scores = metrics.score(model.read, validation.first(512))
        run.validated(scores | {"loss": model.loss(validation.images[:64])} if scores["fg_ari"] is None else scores)
    with run.machine.autocast():
        run.save(model.picture(validation.images))
    model.train()


# ------------------------------------------------------------------------------------------------
# Using a trained model, and the paper's experiments


class Trained(FromRun[Config, Any]):
    """Takes images (B, 3, H, W) of any size, as uint8 or as floats in [0, 1]. What it draws is in [0, 1]."""

    def forward(self, images: Tensor) -> metrics.Reading:
        """The masks (B, K, H, W) and the slots (B, K, D)."""
        masks, slots, _ = self.read(images)
        return metrics.Reading(resized(masks, images.shape[2:]), slots, None)

    def encode(self, images: Tensor, shared: bool = False) -> tuple[Tensor, Tensor]:
        """The slots and their attention (B, K, side, side). For mixing, all start from `shared` noise."""
        image, encoder = self.prepared(images), self.network.encoder
        noise = torch.randn(1 if shared else len(image), self.config.slots, self.config.dim).to(image.device)
        slots, attention = encoder(2 * image - 1, noise.expand(len(image), -1, -1))
        return slots, attention.unflatten(2, (encoder.side, -1))

    def to_pixels(self, latents: Tensor) -> Tensor:
        codec = load_codec(self.config.space, self.config.vae, latents.device)
        return (codec.decode(latents).float().clamp(-1, 1) + 1) / 2

    def sample(self, slots: Tensor) -> Tensor:
        """Images from the diffusion decoder. Cross-attention reads a set, so there may be any number of slots."""
        channels, side, _ = latent_shape(self.config)
        return self.to_pixels(self.network.sample(slots, (channels, side, side)))

    def decode(self, slots: Tensor) -> Tensor:
        """Images from the surrogate, if there is one."""
        return self.to_pixels(self.network.surrogate(slots)) if self.network.surrogate else self.sample(slots)

    def read(self, images: Tensor, reconstruct: bool = False, *, shared: bool = False) -> metrics.Reading:
        """Neither decoder makes masks, so the encoder's last attention is what gets scored."""
        slots, attention = self.encode(images, shared)
        if not (self.network.surrogate and reconstruct):
            return metrics.Reading(attention, slots, None)
        return metrics.Reading(attention, slots, (self.decode(slots) - self.prepared(images)).square().mean((1, 2, 3)))

    @torch.no_grad()
    def loss(self, images: Tensor) -> float:
        """How badly the decoder draws these images. Without masks, this chooses the best checkpoint."""
        parts = self.prepared(images).split(16)
        codec = load_codec(self.config.space, self.config.vae, parts[0].device)
        return sum(self.network.loss(codec.encode(2 * x - 1), self.encode(x)[0]).item() for x in parts) / len(parts)

    def score(self, scenes: data.Scenes) -> dict[str, Any]:
        return metrics.describe(self, scenes, "attention") | metrics.score(lambda x: self.read(x, True), scenes)

    @torch.no_grad()
    def picture(self, images: Tensor) -> Image.Image:
        """For four images: both reconstructions, a composite, and what each slot attends to."""
        image = self.prepared(images[torch.arange(4) % len(images)])
        slots, attention = self.encode(image, shared=True)
        k = torch.arange(self.config.slots, device=slots.device)
        mixed = mix(slots, (k + len(k) * (k % 2)).expand(4, -1))  # the even slots of each, the odd ones of its partner
        tiles = figures.tiles(image=image, **self.drawings(slots), composite=self.decode(mixed))
        masks = F.interpolate(attention, self.config.size)
        return figures.by_column(tiles | figures.slot_columns(tiles["image"][:, None], masks))

    def drawings(self, slots: Tensor) -> dict[str, Tensor]:
        return {"sampled": self.sample(slots)} | ({"surrogate": self.decode(slots)} if self.network.surrogate else {})


def load(run: str | Path, *, best: bool = False, slots: int | None = None, device: str = "cpu") -> Trained:
    c = read_config(run, Config)
    return Trained(c, preset(c.choices()), build(c)).restore(run, best, slots, device)


def probe(model: Trained, args: Namespace) -> None:
    """Predict each object's position, shape and material from its slot (Table 4)."""
    slots, known = metrics.objects(model.read, scenes := data.for_run(model.config, args), one_to_one=True)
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
    probes = {name: metrics.probe(metrics.L2C_PROBE, [slots], values, train)[0] for name, values in labels.items()}
    reports.publish(args, metrics.describe(model, scenes, "attention") | {"probes": probes})


def largest_object(attention: Tensor) -> tuple[int, list[int]]:
    """Of one image's attention (K, h, w): the largest compact slot, and the slots that lie elsewhere."""
    attention, points = attention.flatten(1), grid(attention.shape[1]).to(attention.device)
    weights = F.normalize(attention, p=1, dim=1)                            # (K, N)
    variance = (weights @ points.square() - (weights @ points).square()).sum(dim=1)  # the whole image's is 2 / 3
    slot = int((attention.square().sum(dim=1) * (variance < 0.2)).argmax())
    # A spare slot often holds a copy of an object, which would stay behind as a ghost.
    return slot, (F.cosine_similarity(attention, attention[slot]) < 0.5).nonzero()[:, 0].tolist()


def two_scenes(model: Trained, args: Namespace) -> tuple[Tensor, Tensor, Tensor]:
    """The images A and B, their slots, and their attention at the images' size."""
    images = (segment.central_squares(args.images, model.config.size) if args.images
              else data.for_run(model.config, args).chosen(args.scenes))
    torch.manual_seed(0)  # so that the slots' numbers in one picture hold for the next
    slots, attention = model.encode(images, shared=True)
    return model.prepared(images), slots, F.interpolate(attention, model.config.size)


def compose(model: Trained, args: Namespace) -> None:
    """Draw a scene from chosen slots of two others, A and B (Figure 4).

    The picture numbers the slots. With no choice given, B's largest object replaces A's.
    """
    (image, slots, attention), count = two_scenes(model, args), model.config.slots
    if args.take is None and not args.drop and not args.add:
        args.take, args.add = largest_object(attention[0])[1], [largest_object(attention[1])[0]]
    take = list(range(count)) if args.take is None else args.take
    chosen = [(0, k) for k in take if k not in args.drop] + [(1, k) for k in args.add]
    refuse((not chosen or max(take + args.drop + args.add) >= count, f"choose slots by number, from 0 to {count - 1}"))
    print(name := " ".join(f"{'AB'[i]}{k}" for i, k in chosen), end=": ")

    mixed = figures.tiles(**model.drawings(torch.stack([slots[at] for at in chosen])[None]))
    own = figures.tiles(image=image, **model.drawings(slots))
    parts = figures.cut_out(own["image"][:, None], attention)
    rows = [[*(tiles[i] for tiles in own.values()), *parts[i]] for i in (0, 1)]
    rows.append([torch.ones_like(rows[0][0]), *(tiles[0] for tiles in mixed.values())])
    page = figures.sheet(rows, [*own, *(f"slot {k}" for k in range(count))], ["A", "B", name])
    figures.save(page, reports.picture_file(args, "compose.png"))


def judge(model: Trained, args: Namespace) -> None:
    """Draw the prior at work, on good mixtures of two scenes and on bad ones (Eq. 6)."""
    c, network = model.config, model.network
    refuse((not network.surrogate, "this model has no surrogate to draw a composite; use a run of l2c"))
    image, (a, b), attention = two_scenes(model, args)
    (_, a_rest), (slot, b_rest) = map(largest_object, attention)

    # Good slots hold no halves, so one is made: erase the right half of B's object, and encode B again.
    mask, columns = attention[1:, slot, None], torch.arange(c.size, device=a.device)  # (1, 1, H, W)
    erased = (F.max_pool2d(mask, 3, 1, 1) > 0.1) & (columns > (mask * columns).sum() / mask.sum())
    (masks,), (halves,), _ = model(model.decode(b[None, b_rest]).where(erased, image[1:]))
    half = F.cosine_similarity(masks.flatten(1), (mask * ~erased).flatten()).argmax()
    background = attention[1].sum(dim=(1, 2)).argmax()
    mixtures = {"A's own slots": a, "a whole object": torch.cat([a[a_rest], b[slot, None]]),
                "half an object": torch.cat([a[a_rest], halves[half, None]]),
                "two backgrounds": torch.cat([a, b[background, None]])}

    # One repair is mostly luck. The gradient adds up over many steps, so this shows the mean of 32.
    t, rows = torch.linspace(c.prior_lowest, c.prior_highest - 1, 32, device=a.device).long(), []
    for slots in mixtures.values():
        composite = network.surrogate(slots[None])
        noisy = network.diffusion.add_noise(composite, t, torch.randn(32, *composite.shape[1:]).to(a.device))
        repair = network.diffusion.guess_clean(noisy, t, slots.expand(32, -1, -1)).mean(dim=0, keepdim=True)
        before, noised, after = model.to_pixels(torch.cat([composite, noisy[8:9], repair])).permute(0, 2, 3, 1)
        rows.append([before, noised, after, 0.5 + 3 * (after - before)])
    page = figures.sheet(rows, ["composite", "noised", "repair", "pull, x 3"], list(mixtures))
    figures.save(page, reports.picture_file(args, "judge.png"))


def command_line(script: str, settings: type[Config], *experiments: Callable[..., None]) -> tuple[str, Namespace]:
    commands, numbers = cli.Commands(script, settings), dict[str, Any](type=cli.whole, metavar="N")
    for experiment in experiments:
        add = commands.add(experiment.__name__, experiment.__doc__, draws=experiment is not probe).add_argument
        if experiment is not probe:
            add("--scenes", nargs=2, default=[0, 1], help="These scenes are A and B.", **numbers)
            add("--images", nargs=2, type=Path, metavar="FILE", help="These image files are A and B.")
        if experiment is compose:
            add("--take", nargs="*", help="Start from these slots of A, not from all.", **numbers)
            add("--drop", nargs="+", default=[], help="Leave out these slots of A.", **numbers)
            add("--add", nargs="+", default=[], help="Put in these slots of B.", **numbers)
    return commands.parse()


def use(model: Trained, command: str, args: Namespace) -> None:
    model.config.vae = args.vae or model.config.vae
    if command == "eval":
        reports.publish(args, model.score(data.for_run(model.config, args)))
    elif command == "segment":
        segment.run(model, args)
    else:
        {"probe": probe, "compose": compose, "judge": judge}[command](model, args)


@cli.plain_errors()
def main() -> None:
    command, args = command_line("l2c.py", Config, probe, compose, judge)
    if command == "train":
        return train(configure(vars(args)))
    use(load(args.run, best=args.best, slots=args.slots, device=args.device), command, args)


if __name__ == "__main__":
    main()
