"""A diffusion model as a slot decoder (Latent Slot Diffusion, Jiang et al. 2023).

A broadcast decoder is too weak to draw textured scenes. A diffusion model is not: noise is added
to a picture, and a network learns to predict that noise. The slots are its only other input, so the
more they say about the scene, the better it does, and that trains the encoder. To save work, the
picture is first shrunk to a small grid of latents by Stable Diffusion's frozen autoencoder.

    image -> VAE -> latents -> + noise -> U-Net -> which noise was it?
                                           ^
                              slots -------+  (cross-attention)

    python diffusion_decoder.py                           a one-minute demo of adding and removing noise
    python l2c.py --dataset textured --model lsd          the model, trained and scored

Shapes:  B images   K slots   D numbers a slot   C channels   H, W cells   T tokens
Equation numbers are those of Learning to Compose (Jung et al. 2024).
"""

import re
from collections import OrderedDict
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor, nn

from slot_attention import grid, mlp
from support.datasets.download import weights_file
from support.interface import cli, demos, figures

# ------------------------------------------------------------------------------------------------
# Adding noise, and taking it away

LEVELS = 1000
SPREAD = 0.4  # about the standard deviation of an image's pixels in [-1, 1]; only `quick` uses it


def signal_shares() -> Tensor:
    """Level t turns a share beta_t of the variance into noise, so alpha_bar_t of the signal is left."""
    # These are Stable Diffusion's end points, but L2C joins them by a line, not by a parabola.
    beta = torch.linspace(0.00085, 0.012, LEVELS)
    return (1 - beta).cumprod(dim=0)                                        # alpha_bar (LEVELS,)


class Diffusion(nn.Module):
    """The noise schedule around a `denoiser(noisy, t, slots)`, which predicts the noise or the clean picture."""

    alpha_bar: Tensor

    def __init__(self, denoiser: nn.Module, predicts_noise: bool = True, low_noise_weight: float = 1) -> None:
        super().__init__()
        self.denoiser, self.predicts_noise, self.low_noise_weight = denoiser, predicts_noise, low_noise_weight
        self.register_buffer("alpha_bar", signal_shares(), persistent=False)

    def amplitudes(self, t: Tensor) -> tuple[Tensor, Tensor]:
        """Of the signal and of the noise at the levels t (B,), each (B, 1, 1, 1)."""
        alpha_bar = self.alpha_bar[t][:, None, None, None]
        return alpha_bar.sqrt(), (1 - alpha_bar).sqrt()

    def add_noise(self, clean: Tensor, t: Tensor, noise: Tensor) -> Tensor:
        signal, sigma = self.amplitudes(t)
        return signal * clean + sigma * noise                               # x_t

    def loss(self, clean: Tensor, t: Tensor, noise: Tensor, slots: Tensor) -> Tensor:
        # Eq. 4: L_Diff = w(t) |D(x_t, t, S) - noise|^2, with w = 1. Predicting the clean picture
        # is the same loss with w = (1 - alpha_bar) / alpha_bar: it stresses the high levels, at which
        # only the slots can help.
        guess = self.denoiser(self.add_noise(clean, t, noise), t, slots).float()
        if self.predicts_noise:
            return F.mse_loss(guess, noise)
        # The low levels, where the prior judges, have small errors. A capped weight makes them count.
        signal, sigma = self.amplitudes(t)
        weight = (1 + (SPREAD * signal / sigma).square()).clamp(max=self.low_noise_weight)
        return (weight * (guess - clean).square()).mean()

    def guess_clean(self, noisy: Tensor, t: Tensor, slots: Tensor) -> Tensor:
        signal, sigma = self.amplitudes(t)
        guess = self.denoiser(noisy, t, slots).float()
        return (noisy - sigma * guess) / signal if self.predicts_noise else guess

    @torch.no_grad()
    def sample(self, slots: Tensor, shape: Sequence[int], steps: int = 25) -> Tensor:
        """From pure noise to latents (B, *shape), visiting only `steps` of the levels."""
        levels = torch.linspace(LEVELS - 1, 0, steps + 1, device=slots.device)[:-1].long()
        levels = levels[:, None].expand(-1, len(slots))                     # (steps, B)
        x = torch.randn(len(slots), *shape, device=slots.device)
        for t, following in pairwise(levels):
            clean = self.guess_clean(x, t, slots)
            # An ancestral step (Ho et al. 2020): if the guess were right, the picture at the next
            # level would be Gaussian. It keeps a part of today's noise, and the rest is new.
            (signal, sigma), (next_signal, next_sigma) = self.amplitudes(t), self.amplitudes(following)
            kept = (signal / next_signal) * (next_sigma / sigma)
            noise = kept * (x - signal * clean) / sigma + (1 - kept**2).sqrt() * torch.randn_like(x)
            x = self.add_noise(clean, following, noise)
        return self.guess_clean(x, levels[-1], slots)


# ------------------------------------------------------------------------------------------------
# Blocks, shared by the denoiser, the VAE and L2C's image encoder


def sinusoids(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """A sinusoidal embedding: sines and cosines (..., count) of numbers, at frequencies from 1 down to 1 / 10,000."""
    phases = values[..., None] * 10_000 ** -(torch.arange(count, device=values.device) / count)
    return phases.sin(), phases.cos()


def smooth_positions(side: int, width: int) -> Tensor:
    """A start for learned position embeddings (T, C) in which neighbours are alike, which saves a short run time."""
    phases = grid(side) @ (2 * torch.randn(2, width // 2))
    return torch.cat([phases.sin(), phases.cos()], dim=1)


def as_tokens(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1).flatten(1, 2)                              # (B, C, H, W) -> (B, H W, C)


def as_image(tokens: Tensor, height: int) -> Tensor:
    return tokens.unflatten(1, (height, -1)).permute(0, 3, 1, 2)            # (B, H W, C) -> (B, C, H, W)


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, time_dim: int = 0, eps: float = 1e-5) -> None:
        super().__init__()
        self.norm1, self.conv1 = nn.GroupNorm(32, inputs, eps), nn.Conv2d(inputs, outputs, 3, padding=1)
        self.time = nn.Linear(time_dim, outputs) if time_dim else None
        self.norm2, self.conv2 = nn.GroupNorm(32, outputs, eps), nn.Conv2d(outputs, outputs, 3, padding=1)
        self.conv_shortcut = nn.Conv2d(inputs, outputs, 1) if inputs != outputs else nn.Identity()

    def forward(self, x: Tensor, time: Tensor | None = None) -> Tensor:
        h = self.conv1(F.silu(self.norm1(x)))
        if self.time is not None:  # the noise level shifts each channel
            h = h + self.time(time)[:, :, None, None]
        return self.conv_shortcut(x) + self.conv2(F.silu(self.norm2(h)))


class Attention(nn.Module):
    """Ordinary attention: unlike in Slot Attention, each query's softmax runs over the keys."""

    def __init__(self, width: int, heads: int, context: int = 0, *, bias: bool = False, out_bias: bool = True,
                 dropout: float = 0) -> None:
        super().__init__()
        self.heads, self.dropout = heads, dropout
        self.query = nn.Linear(width, width, bias)
        self.key, self.value = nn.Linear(context or width, width, bias), nn.Linear(context or width, width, bias)
        self.out = nn.Linear(width, width, out_bias)

    def mix(self, q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
        """softmax(q k^T / sqrt(d)) v, for each head."""
        if q.is_cpu:  # there, the fused kernel's backward pass is several times slower
            return F.dropout((q @ (k * k.shape[-1] ** -0.5).mT).softmax(dim=-1), dropout) @ v
        return F.scaled_dot_product_attention(q, k, v, dropout_p=dropout)

    def forward(self, x: Tensor, context: Tensor | None = None) -> Tensor:
        context = x if context is None else context
        q, k, v = (y.unflatten(2, (self.heads, -1)).transpose(1, 2)         # (B, heads, T, C / heads)
                   for y in (self.query(x), self.key(context), self.value(context)))
        mixed = self.mix(q, k, v, self.dropout if self.training else 0)
        return self.out(mixed.transpose(1, 2).flatten(2))                   # (B, T, C)


class SelfAttention(nn.Module):
    """Lets the cells of a small feature map see each other."""

    def __init__(self, width: int, heads: int, eps: float = 1e-5) -> None:
        super().__init__()
        self.group_norm, self.attend = nn.GroupNorm(32, width, eps), Attention(width, heads, bias=True)

    def forward(self, x: Tensor, _slots: Tensor | None = None) -> Tensor:
        return x + as_image(self.attend(as_tokens(self.group_norm(x))), x.shape[2])


class GEGLU(nn.Module):
    """An activation in which one half of the channels gates the other (Shazeer 2020)."""

    def forward(self, x: Tensor) -> Tensor:
        value, gate = x.chunk(2, dim=-1)
        return value * F.gelu(gate)


def gated_mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.LayerNorm(inputs), nn.Linear(inputs, 2 * hidden), GEGLU(), nn.Linear(hidden, outputs))


class SlotReader(nn.Module):
    """Stable Diffusion's transformer block, with slots where that model has words."""

    place: Tensor

    def __init__(self, width: int, side: int, slot_dim: int, heads: int = 8) -> None:
        super().__init__()
        self.norm, self.enter = nn.GroupNorm(32, width, 1e-6), nn.Linear(width, width)
        self.norm1, self.among_cells = nn.LayerNorm(width), Attention(width, heads)
        self.norm2, self.to_slots = nn.LayerNorm(width), Attention(width, heads, slot_dim)
        self.mlp, self.leave = gated_mlp(width, 4 * width, width), nn.Linear(width, width)
        # A cell must know where it is to find the slot that lies there, and convolutions don't tell it.
        x, y = torch.meshgrid(torch.arange(side), torch.arange(side), indexing="xy")
        place = torch.cat([*sinusoids(x.flatten(), width // 4), *sinusoids(y.flatten(), width // 4)], dim=1)
        self.register_buffer("place", place, persistent=False)              # (T, C)

    def forward(self, x: Tensor, slots: Tensor) -> Tensor:
        h = self.enter(as_tokens(self.norm(x))) + self.place                # (B, T, C)
        h = h + self.among_cells(self.norm1(h))
        h = h + self.to_slots(self.norm2(h), slots)
        h = h + self.mlp(h)
        return x + as_image(self.leave(h), x.shape[2])


def upsample(width: int) -> nn.Sequential:
    return nn.Sequential(OrderedDict(enlarge=nn.Upsample(scale_factor=2), conv=nn.Conv2d(width, width, 3, padding=1)))


# ------------------------------------------------------------------------------------------------
# The U-Net


class Stage(nn.Module):
    """One stop on the way down or up: a residual block, then perhaps attention, then perhaps a change of size."""

    def __init__(self, residual: Residual | None = None, attention: nn.Module | None = None,
                 resize: nn.Module | None = None) -> None:
        super().__init__()
        self.residual, self.attention, self.resize = residual, attention, resize

    def forward(self, x: Tensor, time: Tensor | None, slots: Tensor | None) -> Tensor:
        x = self.residual(x, time) if self.residual else x
        x = self.attention(x, slots) if self.attention else x
        return self.resize(x) if self.resize else x


class UNet(nn.Module):
    """Halve the picture level by level, then double it again. Each stage's output on the way down reaches
    the way up by a skip connection, so the result has both the wide view and the fine detail.

    With a `slot_dim` it is the denoiser. Without, it has no time and no slots, and is L2C's image encoder.
    """

    def __init__(self, inputs: int, outputs: int, widths: Sequence[int], side: int, slot_dim: int = 0) -> None:
        super().__init__()
        self.base = base = widths[0]
        time_dim = 4 * base if slot_dim else 0
        if slot_dim:
            self.read_slots = nn.Linear(slot_dim, base)
            self.read_time = nn.Sequential(nn.Linear(base, time_dim), nn.SiLU(),
                                           nn.Linear(time_dim, time_dim), nn.SiLU())

        def stage(a: int, b: int, level: int) -> Stage:
            return Stage(Residual(a, b, time_dim), SlotReader(b, side >> level, base) if slot_dim else None)

        # `skips` lists the width of each skip connection.
        self.first = nn.Conv2d(inputs, base, 3, padding=1)
        self.down, self.up, skips, last = nn.ModuleList(), nn.ModuleList(), [base], len(widths) - 1
        for level, width in enumerate(widths):
            self.down.extend([stage(skips[-1], width, level), stage(width, width, level)])
            skips += [width, width]
            if level < last:
                self.down.append(Stage(resize=nn.Conv2d(width, width, 3, stride=2, padding=1)))
                skips.append(width)

        # Table 3 gives the image encoder 8 heads; the released code has heads of 8 channels.
        attention = SlotReader(width, side >> last, base) if slot_dim else SelfAttention(width, width // 8)
        self.middle = nn.ModuleList([Stage(Residual(width, width, time_dim), attention),
                                     Stage(Residual(width, width, time_dim))])

        for level in reversed(range(len(widths))):
            for _ in range(3):
                self.up.append(stage(width + skips.pop(), widths[level], level))
                width = widths[level]
            if level:
                self.up[-1].resize = upsample(width)
        self.last = nn.Sequential(nn.GroupNorm(32, base), nn.SiLU(), nn.Conv2d(base, outputs, 3, padding=1))

    def forward(self, x: Tensor, t: Tensor | None = None, slots: Tensor | None = None) -> Tensor:
        time = None
        if t is not None:  # (B,) levels become (B, 4 base) vectors
            sines, cosines = sinusoids(t, self.base // 2)
            time, slots = self.read_time(torch.cat([cosines, sines], dim=1)), self.read_slots(slots)
        skips = [x := self.first(x)]
        for stage in self.down:
            skips.append(x := stage(x, time, slots))
        for stage in self.middle:
            x = stage(x, time, slots)
        for stage in self.up:
            x = stage(torch.cat([x, skips.pop()], dim=1), time, slots)
        return self.last(x)


# ------------------------------------------------------------------------------------------------
# The transformer, of which l2c.py makes its surrogate decoder


def start_as_released(module: nn.Module) -> None:
    """Xavier weights and zero biases, but Kaiming weights before a ReLU."""
    before_relu = {a for parent in module.modules() if isinstance(parent, nn.Sequential)
                   for a, b in pairwise(parent.children()) if isinstance(b, nn.ReLU)}
    for layer in module.modules():
        if isinstance(layer, nn.Linear):
            (nn.init.kaiming_uniform_ if layer in before_relu else nn.init.xavier_uniform_)(layer.weight)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)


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
            self.places.data = smooth_positions(side, width)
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


# ------------------------------------------------------------------------------------------------
# Between pixels and latents


class VAE(nn.Module):
    """Stable Diffusion's autoencoder, frozen: (B, 3, H, W) in [-1, 1] to (B, 4, H / 8, W / 8), and back."""

    URL = "https://huggingface.co/stabilityai/sd-vae-ft-ema/resolve/main/diffusion_pytorch_model.safetensors"
    SHA256 = "32db726da04f06c1b6b14c0043ce115cc87a501482945c5add89a40d838fcb46"
    SCALE = 0.18215  # gives the latents a deviation near 1, which the noise schedule assumes

    def __init__(self) -> None:
        super().__init__()

        # The layers bear their names in the published file.
        def blocks(name: str, *widths: int) -> dict[str, nn.Module]:
            return {f"{name}_resnets_{i}": Residual(a, b, eps=1e-6) for i, (a, b) in enumerate(pairwise(widths))}

        def middle() -> dict[str, nn.Module]:
            return {"mid_block_resnets_0": Residual(512, 512, eps=1e-6),
                    "mid_block_attentions_0": SelfAttention(512, 1, 1e-6),
                    "mid_block_resnets_1": Residual(512, 512, eps=1e-6)}

        def head(a: int, b: int) -> dict[str, nn.Module]:
            return {"conv_norm_out": nn.GroupNorm(32, a, 1e-6), "act": nn.SiLU(),
                    "conv_out": nn.Conv2d(a, b, 3, padding=1)}

        encoder: dict[str, nn.Module] = {"conv_in": nn.Conv2d(3, 128, 3, padding=1)}
        for level, (a, b) in enumerate([(128, 128), (128, 256), (256, 512), (512, 512)]):
            encoder |= blocks(f"down_blocks_{level}", a, b, b)
            if level < 3:  # unlike the U-Net, it pads only on the right and at the bottom
                encoder[f"pad_{level}"] = nn.ZeroPad2d((0, 1, 0, 1))
                encoder[f"down_blocks_{level}_downsamplers_0_conv"] = nn.Conv2d(b, b, 3, stride=2)
        decoder: dict[str, nn.Module] = {"conv_in": nn.Conv2d(4, 512, 3, padding=1), **middle()}
        for level, (a, b) in enumerate([(512, 512), (512, 512), (512, 256), (256, 128)]):
            decoder |= blocks(f"up_blocks_{level}", a, b, b, b)
            if level < 3:
                decoder[f"up_blocks_{level}_upsamplers_0"] = upsample(b)
        self.encoder = nn.Sequential(OrderedDict(encoder | middle() | head(512, 8)))
        self.quant_conv, self.post_quant_conv = nn.Conv2d(8, 8, 1), nn.Conv2d(4, 4, 1)
        self.decoder = nn.Sequential(OrderedDict(decoder | head(128, 3)))

    def encode(self, image: Tensor) -> Tensor:
        # The released code samples the posterior. Its deviation is about 1/2000 of the latents'
        # spread, so the mean does as well, and can be computed once for each image.
        mean, _log_variance = self.quant_conv(self.encoder(image)).chunk(2, dim=1)
        return mean * self.SCALE

    def decode(self, latents: Tensor) -> Tensor:
        return self.decoder(self.post_quant_conv(latents / self.SCALE))

    @classmethod
    def pretrained(cls, path: str | Path | None = None) -> VAE:
        """The published weights: from `path`, the file or its folder, or else downloaded once."""
        advice = "fetch the file yourself and name it with --vae PATH; --preset quick needs no VAE"
        file = weights_file(cls.URL, cls.SHA256, "335 MB", advice, path)

        def letters(key: str) -> str:
            """Our names and the file's differ in little but punctuation."""
            return re.sub(r"[._]|attend", "", key.replace("proj_attn", "out"))

        with torch.device("meta"):  # no time is spent on random weights
            vae = cls()
        published = {letters(key): weight for key, weight in load_file(file).items()}
        vae.load_state_dict({key: published[letters(key)] for key in vae.state_dict()}, assign=True)
        return vae.requires_grad_(False).eval()


# ------------------------------------------------------------------------------------------------
# Only for the `quick` preset: a first reading can skip this section.


class Patches(nn.Module):
    """What the `quick` preset has for a VAE: each 4x4 patch of pixels becomes one cell of 48 channels."""

    def encode(self, image: Tensor) -> Tensor:
        return F.pixel_unshuffle(image, 4)

    def decode(self, latents: Tensor) -> Tensor:
        return F.pixel_shuffle(latents, 4)


class PatchDenoiser(nn.Module):
    """The same transformer as a denoiser, given the noisy cells instead of a blank token."""

    def __init__(self, transformer: Transformer, channels: int) -> None:
        super().__init__()
        self.transformer = transformer
        self.read_cells, self.read_time = nn.Linear(channels, transformer.width), nn.Linear(16, transformer.width)

    def forward(self, noisy: Tensor, t: Tensor, slots: Tensor) -> Tensor:
        time = self.read_time(torch.cat(sinusoids(t / 100, 8), dim=1))          # (B, C)
        return as_image(self.transformer(self.read_cells(as_tokens(noisy)) + time[:, None], slots), noisy.shape[2])


class SmallResidual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(width, width, 3, padding=1), nn.Conv2d(width, width, 3, padding=1)
        self.time = nn.Linear(32, width)
        self.conv2.weight.data *= 0.2  # with no normalisation, each block must start near the identity

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        return x + self.conv2(F.relu(self.conv1(x) + self.time(time)[:, :, None, None]))


class SmallSlotReader(nn.Module):
    def __init__(self, width: int, side: int, slot_dim: int) -> None:
        super().__init__()
        self.norm, self.to_slots = nn.LayerNorm(width), Attention(width, 4, slot_dim)
        self.places, self.mlp = nn.Parameter(smooth_positions(side, width)), mlp(width, 2 * width, width)

    def forward(self, x: Tensor, slots: Tensor) -> Tensor:
        h, places = as_tokens(x), self.places.to(x.dtype)                   # (B, T, C), (T, C)
        h = h + self.to_slots(self.norm(h) + places, slots)
        return as_image(h + self.mlp(h + places), x.shape[2])


class SmallDenoiser(nn.Module):
    """The `quick` preset's denoiser: a U-Net of two levels on patches, which predicts the clean picture.

    It reads the slots only on its coarse level, so it relies on what it knows of scenes. That makes it a
    judge. One that can draw all that the slots say agrees with the surrogate, even on half an object.
    """

    alpha_bar: Tensor

    def __init__(self, width: int, side: int, slot_dim: int) -> None:
        super().__init__()
        fine = width // 2
        self.read_time = nn.Sequential(nn.Linear(16, 32), nn.SiLU())
        self.first, self.before = nn.Conv2d(12, fine, 3, padding=1), SmallResidual(fine)
        self.down, self.up = nn.Conv2d(fine, width, 2, 2), nn.ConvTranspose2d(width, fine, 2, 2)
        self.readers = nn.ModuleList(SmallSlotReader(width, side, slot_dim) for _ in range(2))
        self.middle = nn.ModuleList(SmallResidual(width) for _ in range(2))
        self.after, self.last = SmallResidual(fine), nn.Conv2d(fine, 12, 3, padding=1)
        self.register_buffer("alpha_bar", signal_shares(), persistent=False)

    def forward(self, noisy: Tensor, t: Tensor, slots: Tensor) -> Tensor:
        # Preconditioning (Karras et al. 2022): x is the clean picture plus noise of deviation sigma. The best
        # linear guess is a multiple of x, so the network supplies only the rest, at unit size on every level.
        alpha_bar = self.alpha_bar[t][:, None, None, None]
        x, sigma = noisy / alpha_bar.sqrt(), (1 / alpha_bar - 1).sqrt()     # (B, 48, side, side)
        deviation = (sigma**2 + SPREAD**2).sqrt()
        time = self.read_time(torch.cat(sinusoids(t / 100, 8), dim=1))          # (B, 32)

        h = F.pixel_unshuffle(F.pixel_shuffle(x / deviation, 4), 2)         # (B, 12, 2 side, 2 side)
        skip = self.before(self.first(h), time)
        h = self.down(skip)                                                 # (B, C, side, side)
        for reader, residual in zip(self.readers, self.middle, strict=True):
            h = residual(reader(h, slots), time)
        rest = F.pixel_unshuffle(F.pixel_shuffle(self.last(self.after(skip + self.up(h), time)), 2), 4)
        return (SPREAD / deviation) ** 2 * x + sigma * SPREAD / deviation * rest


# ------------------------------------------------------------------------------------------------
# A demo: python diffusion_decoder.py


def demo(steps: int) -> Image.Image:
    """Train a small U-Net for a minute, then draw noise being added, and what it makes of each level.

    Its one slot is blank. Where the noise has hidden the scene, it can only guess: there, real slots would help.
    """
    images, patches = 2 * demos.tetrominoes(pieces=3, size=32) - 1, Patches()
    diffusion = Diffusion(UNet(48, 48, [64], side=8, slot_dim=1), predicts_noise=False)

    for image in demos.training(diffusion, images, steps):
        clean, t = patches.encode(image), torch.randint(LEVELS, (len(image),))
        diffusion.loss(clean, t, torch.randn_like(clean), torch.zeros(len(image), 1, 1)).backward()

    t = torch.tensor([0, 50, 150, 300, 450, 600, 750, 999])
    clean = patches.encode(images[:1])                                      # (1, 48, 8, 8)
    noisy = diffusion.add_noise(clean, t, torch.randn_like(clean))          # (8, 48, 8, 8)
    rows = {"noise added": noisy, "and removed": diffusion.guess_clean(noisy, t, torch.zeros(len(t), 1, 1))}
    tiles = [list((patches.decode(row).permute(0, 2, 3, 1) + 1) / 2) for row in rows.values()]
    return figures.sheet(tiles, [f"t = {level}" for level in t.tolist()], list(rows))


if __name__ == "__main__":
    with cli.plain_errors():
        steps, path = demos.start("diffusion_decoder", demo.__doc__, 600)
        figures.save(demo(steps), path)
