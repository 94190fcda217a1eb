"""SLATE+ (Singh et al. 2022, as Jung et al. 2024 use it): a language model as the slot decoder.

This is the other baseline of L2C's Table 1. Read l2c.py first: the slot encoder and the transformer
are those. Each cell of an image's latents is replaced by the number of the nearest entry in a
codebook, so the image becomes a sentence. The transformer reads it row by row and predicts each next
token. The slots are its only view of what is still to come, and that trains the encoder.

    image -> encoder -> slots ---------------------------+
      |                                                  v
      +-> latents -> tokens -> start, t1, t2, ... -> transformer -> t1, t2, t3, ...

    python -m extras.slate --dataset textured             minutes on a laptop, with no download
    python -m extras.slate --dataset clevrtex --preset paper

Shapes:  B images   K slots   D numbers a slot   T latent cells   C channels   V codes
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import data
import l2c
import metrics
from diffusion_decoder import Attention, Transformer, TransformerBlock, as_image, as_tokens
from slot_attention import float32
from support.interface import cli
from support.training import Machine, Run, adam, inherited, learned, read_config, refuse

# ------------------------------------------------------------------------------------------------
# The model


class Codebook(nn.Module):
    """V typical latent cells.

    The paper takes its tokens from a published VQGAN, but does not say which. Here the codes are
    the k-means centres of the training images' latents: one cell is still one token.
    """

    codes: Tensor

    def __init__(self, count: int, channels: int) -> None:
        super().__init__()
        self.register_buffer("codes", torch.zeros(count, channels))         # (V, C)

    def tokens(self, cells: Tensor) -> Tensor:
        """The nearest code to each cell: (..., C) gives (...)."""
        with float32(cells):  # bf16 cannot tell near codes apart
            # |x - c|^2 = |x|^2 - 2 x . c + |c|^2, and |x|^2 is the same for every code.
            return F.linear(cells, -2 * self.codes, self.codes.square().sum(dim=1)).min(dim=-1).indices

    def fit(self, cells: Tensor) -> None:
        """k-means on the cells (M, C): give each to its nearest code, and move each code to their mean."""
        distinct = np.random.default_rng(0).permutation(np.unique(cells.cpu().numpy(), axis=0))
        self.codes.copy_(torch.from_numpy(np.resize(distinct, self.codes.shape)))  # too few cells repeat
        for _ in range(10):
            owners = torch.cat([self.tokens(some) for some in cells.split(4096)])  # (M,)
            counts = owners.bincount(minlength=len(self.codes))[:, None]           # (V, 1)
            sums = torch.zeros_like(self.codes).index_add(0, owners, cells)        # (V, C)
            self.codes.copy_((sums / counts).where(counts > 0, self.codes))


class CausalAttention(Attention):
    """A token sees itself and those before it. Otherwise it could read its answer off the next one."""

    def mix(self, q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True)


class Slate(nn.Module):
    surrogate = None  # l2c.py's pictures and scores ask for one

    def __init__(self, encoder: l2c.SlotEncoder, codebook: Codebook, transformer: Transformer) -> None:
        super().__init__()
        self.encoder, self.codebook, self.transformer = encoder, codebook, transformer
        self.start = len(codebook.codes)  # one more token, which opens every sentence
        self.words = nn.Embedding(self.start + 1, transformer.width)
        for block in transformer.blocks:  # the same first weights, in attention that cannot look ahead
            assert isinstance(block, TransformerBlock)
            causal = CausalAttention(transformer.width, block.among_cells.heads, out_bias=False,
                                     dropout=block.among_cells.dropout)
            causal.load_state_dict(block.among_cells.state_dict())
            block.among_cells = causal

    def next_tokens(self, tokens: Tensor, slots: Tensor) -> Tensor:
        """Tokens (B, t) give logits (B, t + 1, V). Row i is for token i, and has seen only those before it."""
        return self.transformer(self.words(F.pad(tokens, (1, 0), value=self.start)), slots)

    def forward(self, pixels: Tensor, latents: Tensor, noise: Tensor) -> Tensor:
        slots, _ = self.encoder(pixels / 127.5 - 1, noise)                  # (B, K, D)
        return self.loss(latents, slots)

    def loss(self, latents: Tensor, slots: Tensor) -> Tensor:
        tokens = self.codebook.tokens(as_tokens(latents))                   # (B, T)
        # L = -mean_i log p(t_i | t_<i, S). The true tokens are fed in, so all T are scored in one pass.
        logits = self.next_tokens(tokens[:, :-1], slots)                    # (B, T, V)
        return F.cross_entropy(logits.flatten(0, 1), tokens.flatten())

    def sample(self, slots: Tensor, shape: tuple[int, int, int]) -> Tensor:
        """Latents (B, *shape), written one token at a time, always the likeliest."""
        tokens = slots.new_empty(len(slots), 0, dtype=torch.long)
        for _ in range(shape[1] * shape[2]):
            tokens = torch.cat([tokens, self.next_tokens(tokens, slots)[:, -1:].argmax(dim=2)], dim=1)
        return as_image(self.codebook.codes[tokens], shape[1])


# ------------------------------------------------------------------------------------------------
# Settings


@dataclass
class Config(l2c.Config):
    """L2C's encoder, transformer and schedule, so that the two are compared at equal budget."""

    # SLATE+
    model: Literal["slate"] = "slate"  # type: ignore[assignment]  # This file has no other model.
    codes: int = 4096           # The codebook has V entries.

    architecture = *l2c.Config.architecture, "codes"
    unused = ("denoiser", "denoiser_width", "predict", "diffusion", "recon", "prior", "reg", "share_init", "mixing",
              "compose_start", "prior_lowest", "prior_highest", "prior_group", "low_noise_weight")


def preset(given: dict[str, Any]) -> Config:
    c = l2c.preset(given | {"model": "slate"})
    return Config.of(vars(c) | ({"codes": 512} if c.preset == "quick" else {}))


def configure(given: dict[str, Any]) -> Config:
    given = inherited(given, Config)
    l2c.check(c := preset(given).with_flags(given))
    refuse((not c.codes, "--codes must be more than 0"))
    data.enough_slots(c, given)
    return c


def build(c: Config) -> Slate:
    codebook = Codebook(c.codes, l2c.latent_shape(c)[0])
    return Slate(l2c.build_encoder(c), codebook, l2c.build_transformer(c, c.width, c.codes, c.dropout))


# ------------------------------------------------------------------------------------------------
# Training


def train(c: Config) -> None:
    machine = Machine(c)
    run = Run(c, machine)
    scenes, validation, test = data.for_training(c)
    batches = l2c.training_data(c, scenes, machine)

    def batch_of(step: int) -> list[Tensor]:
        return [*batches(step), torch.randn(c.batch_size, c.slots, c.dim, device=machine.device)]

    torch.manual_seed(c.seed)
    model: Any = build(c)
    # About 64 cells for each code. It is fitted on the CPU, where every process finds the same codes;
    # a checkpoint's own then replace them.
    count = -(-64 * c.codes // (c.batch_size * model.transformer.side**2))
    model.codebook.fit(torch.cat([as_tokens(batches(1 + i)[1]).flatten(0, 1).cpu() for i in range(count)]))
    optimiser = adam(machine.place(model), c.lr, c.beta2, c.muon_lr, dtype=machine.dtype)
    scaler = torch.GradScaler(machine.device.type, enabled=machine.dtype == torch.float16)
    compute = machine.prepare(model, batch_of(1))
    origin = run.restore(model, [optimiser], scaler, scenes.origin)
    trained = l2c.Trained(c, preset(c.choices()), model, origin)

    for step in run.steps():  # l2c.py explains each line
        l2c.start_waves(c, model.encoder, step)
        for piece, share in machine.pieces(batch_of(step)):
            with machine.autocast():
                loss = compute(*piece)
            scaler.scale(share * loss).backward()
            run.add(share, loss=loss)
        scaler.unscale_(optimiser)
        norm = nn.utils.clip_grad_norm_(learned(optimiser), c.clip)
        for group in optimiser.param_groups:
            group["lr"] = l2c.schedule(c, step) * group["peak_lr"]
        scaler.step(optimiser)
        scaler.update()
        optimiser.zero_grad(set_to_none=False)

        run.log(norm)
        if run.time_to_save():
            l2c.save(trained, run, validation)
    if run.writes:
        run.finish(trained.eval().score(test))
        metrics.check_memorising(trained.loss, scenes.images, validation.images)


def load(run: str | Path, *, best: bool = False, slots: int | None = None, device: str = "cpu") -> l2c.Trained:
    c = read_config(run, Config)
    return l2c.Trained(c, preset(c.choices()), build(c)).restore(run, best, slots, device)


@cli.plain_errors()
def main() -> None:
    command, args = l2c.command_line("python -m extras.slate", Config, l2c.probe, l2c.compose)
    if command == "train":
        return train(configure(vars(args)))
    l2c.use(load(args.run, best=args.best, slots=args.slots, device=args.device), command, args)


if __name__ == "__main__":
    main()
