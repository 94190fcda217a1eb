"""DISA (Majellaro et al. 2025): slots whose shape and texture can be changed apart.

Invariant Slot Attention (isa.py) takes position and scale out of a slot. DISA splits what is left
in two, by controlling what each half can see and what it must draw. The shape half sees only the
image's edges, and must draw the mask alone. The texture half sees the colours, but its decoder is
handed the shape for free, so it gains nothing by storing it; a small penalty squeezes out the rest.

    image -> Sobel -> CNN -> ISA --> shape ------------+--> mask decoder ----+
      |                       | attention, frames      |                     +--> blend
      +-------------> CNN -> mean -> texture ----------+--> texture decoder -+

    python disa.py --dataset tetrominoes                  minutes on a laptop; the paper's recipe on CUDA
    python disa.py --dataset clevr6 --model isa           the baselines are isa and sa
    disa.load("pretrained/disa-tetrominoes")(images)      in Python: masks and slots

Shapes:  B images   K slots   D numbers in each half   C channels   N feature positions   P pixels
"""

import sys
from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

if __name__ == "__main__":  # `python -m` looks in the working folder first, which may have a `data` of its own
    sys.path.insert(0, str(Path(__file__).parent))

import data
import metrics
from isa import ISA, InvariantSlotAttention, RelativeMLP
from slot_attention import SA, ConvDecoder, Decoder, Drawing, Encoder, PixelDecoder, Slots, float32, mlp
from support import UserError
from support.interface import cli, figures, reports, segment
from support.training import FromRun, Machine, Recipe, Run, adam, inherited, learned, read_config, refuse, resized

# ------------------------------------------------------------------------------------------------
# The model


def sobel(image: Tensor, strongest: bool = False) -> Tensor:
    """How fast the colour changes at each pixel: outlines stay, and flat colour is gone."""
    with float32(image):
        # Not in the paper: the code filters at three times the size, which makes the edges thin.
        x = F.interpolate(image.contiguous(), scale_factor=3, mode="bilinear")  # (B, 3, 3H, 3W)
        # Eq. 8: each kernel is a difference along one axis times a (1, 2, 1) blur along the other.
        dx, dy = x[..., :-2] - x[..., 2:], x[..., :-2, :] - x[..., 2:, :]
        gx = dx[..., :-2, :] + 2 * dx[..., 1:-1, :] + dx[..., 2:, :]        # (B, 3, 3H - 2, 3W - 2)
        gy = dy[..., :-2] + 2 * dy[..., 1:-1] + dy[..., 2:]
        # Eq. 9. The code's kernels are twice the paper's, hence the 4.
        edges = (4 * (gx * gx + gy * gy) + 1e-8).sqrt()
        # Eq. 9's mean over the channels lets some colour through: on black, yellow has twice the edge of red.
        # Not in the paper: in its strongest channel, each has the same.
        edges = edges.amax(dim=1, keepdim=True) / 2 if strongest else edges.mean(dim=1, keepdim=True)
        return F.interpolate(edges, image.shape[2:], mode="bilinear")       # (B, 1, H, W)


class DISA(nn.Module):
    def __init__(self, shape_encoder: Encoder, attention: InvariantSlotAttention, mask_decoder: Decoder,
                 texture_encoder: Encoder, texture_decoder: Decoder, dim: int, *,
                 gain: float = 1, use_sobel: bool = True, strongest_edge: bool = False, edge_power: float = 1,
                 clip_textures: bool = True) -> None:
        super().__init__()
        self.dim, self.gain, self.clip_textures = dim, gain, clip_textures
        self.use_sobel, self.strongest_edge, self.edge_power = use_sobel, strongest_edge, edge_power
        self.shape_encoder, self.attention, self.mask_decoder = shape_encoder, attention, mask_decoder
        self.texture_encoder, self.texture_decoder = texture_encoder, texture_decoder
        channels = texture_encoder.channels
        self.texture_value = nn.Sequential(nn.LayerNorm(channels), nn.Linear(channels, dim))  # v of Eq. 6
        self.texture_code = nn.Linear(2, dim)                                                 # g
        self.texture_mlp = mlp(dim, dim, dim)                                                 # f
        self.texture_head = mlp(dim, 128, dim)                                                # h
        self.decoder_code = nn.Linear(2, 2 * dim)

    def edges(self, image: Tensor) -> Tensor:
        # Not in the paper: under a power below 1, a faint object's outline looks much like a bright one's.
        return sobel(image, self.strongest_edge) ** self.edge_power

    def encode(self, image: Tensor, noise: Tensor) -> Slots:
        # Eq. 5: the objects are found from the edges alone, so these vectors know shape, not colour.
        shape = self.attention(self.shape_encoder(self.edges(image) if self.use_sobel else image), noise)

        # Eq. 6: S^tex = h(sum_j w_j f(v(X) + g(G^i))). There is no second competition: each slot
        # reads the colours under the attention that it has already won.
        f: Any = self.texture_mlp
        values = RelativeMLP(self.texture_value(self.texture_encoder(image)), self.texture_code, f[0], f[1], f[3])
        weights = shape.attention / shape.attention.sum(dim=2, keepdim=True)             # (B, K, N)
        pooled = values.mean(weights, self.attention.relative(self.attention.points, shape))
        with float32(pooled):
            texture = self.texture_head(pooled)                                          # (B, K, D)
        return shape._replace(vectors=torch.cat([texture, shape.vectors], dim=-1))       # (B, K, 2D)

    def decode(self, slots: Slots, where: Tensor | None = None) -> Drawing:
        canvas = self.attention.broadcast(slots, self.decoder_code)
        # The mask is drawn from the shape half alone, so the shape has to be stored there.
        shape = canvas._replace(vector=canvas.vector[..., self.dim :], slope=canvas.slope[:, self.dim :])
        logits, textures = self.mask_decoder(shape, where), self.texture_decoder(canvas, where)  # (B, K, P, 1 or 3)
        # Not in the paper: the code clips DISA's textures, though not those of SA or ISA.
        return Drawing(self.gain * logits[..., 0], textures.clamp(0, 1) if self.clip_textures else textures)


Model = SA | ISA | DISA

# ------------------------------------------------------------------------------------------------
# The loss


class Reconstruction(nn.Module):
    """All the heavy work of a step, as one module, to be compiled and shared among GPUs."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, image: Tensor, noise: Tensor, *sample: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """L_rec, the slots (B, K, 2D), and the masks' logits (B, K, P). Only `quick` has a `sample` of pixels."""
        slots = self.model.encode(image, noise)
        target = image.flatten(2).mT                                        # (B, P, 3)
        if sample:
            error, drawing = sampled_error(self.model, slots, target, *sample)
        else:
            error = F.mse_loss((drawing := self.model.decode(slots)).image, target)
        return error, slots.vectors, drawing.logits


def objective(c: Config, step: int, error: Tensor, vectors: Tensor, centre: Tensor) -> tuple[Tensor, Tensor]:
    """The loss and its variance term. Pulled together, two red pieces of different shapes get one texture vector.

    `centre` is the mean slot of the whole batch. It needs no gradient, as deviations from a mean sum to zero.
    """
    count = c.batch_size * c.slots
    each = (vectors - centre).square().mean(dim=(0, 1)) * count / max(1, count - 1)  # (2D,)
    variance = each[: c.dim].mean() + (each[c.dim :].mean() if c.variance_of_shape and c.model == "disa" else 0)
    # Eq. 7: L = L_rec + lambda Var(S^tex), with the variance over all slots of the batch
    return error + (c.variance if step >= c.variance_start else 0) * variance, variance


# ------------------------------------------------------------------------------------------------
# Settings


@dataclass
class Config(Recipe):
    """Every field is a flag. The defaults are the paper's DISA on Tetrominoes."""

    # The run
    dataset: str = "tetrominoes"                  # `python data.py --help` lists the datasets.
    model: Literal["disa", "isa", "sa"] = "disa"  # Train DISA, or one of its two baselines.
    preset: Literal["paper", "quick"] = "paper"   # The default is paper on CUDA, and quick on anything else.
    source: Literal["official", "generated", "own"] = "official"  # Given a choice, quick takes generated scenes.
    split: str = "train"        # Train on this split; `all` trains and scores on whatever the files hold.
    seed: int = 0               # The seed sets the first weights, the batches and the noise.
    # The encoder
    size: int = 35              # Images are resized to this side.
    slots: int = 4              # There are K slots; by default, as many as the dataset needs.
    dim: int = 32               # D numbers make each half of a slot in DISA, and a whole slot in SA and ISA.
    iterations: int = 3         # Slot attention runs for this many rounds.
    channels: int = 32          # The encoder has this many channels.
    texture_channels: int = 32  # DISA's texture encoder has this many channels.
    kernel: int = 5             # After its first layer, the encoder has kernels of this side.
    texture_kernel: int = 5     # After its first layer, DISA's texture encoder has kernels of this side.
    stride: int = 1             # The encoders' first layer has this stride.
    hidden: int = 64            # The MLP that makes ISA's keys and values has this many units.
    learn_frames: bool = True   # Learn the slots' first positions and scales, or else sample them.
    use_scale: bool = True      # Give each slot a scale as well as a position.
    first_scale: float = 0.1    # Slots start with this mean scale.
    reach: float = 5.0          # One unit of a slot's relative grid is this many times its scale.
    # The decoders
    decoder: Literal["conv", "pixel"] = "conv"  # Decode with the paper's convolutions, or an MLP for each pixel.
    decoder_channels: int = 32  # A decoder has this many channels.
    texture_width: int = 32     # DISA's texture decoder has this many channels.
    decoder_depth: int = 3      # A decoder has this many hidden layers.
    doublings: int = 0          # In a conv decoder, this many layers double the resolution.
    texture_waves: int = 16     # A pixel decoder of textures gets Fourier features of this many frequencies.
    mask_waves: int = 0         # DISA's pixel decoder of masks gets Fourier features of this many frequencies.
    gain: float = 1.0           # The masks' logits are multiplied by this.
    clip_textures: bool = True  # Clip DISA's textures to [0, 1].
    # Separating shape from texture
    sobel: bool = True          # The shape encoder sees only edges; turning this off is an ablation of F.1.
    strongest_edge: bool = False  # An edge is as strong as in its strongest channel, not as the channels' mean.
    edge_power: float = 1.0     # The shape encoder sees the edges' strength raised to this power.
    variance: float = 0.32      # This is lambda, the variance term's weight in Eq. 7; 0 is an ablation of F.1.
    variance_of_shape: bool = False  # The variance term covers the shape half too.
    variance_start: int = 0     # The variance term counts from this step.
    plain_noise: float = 0.3    # Images get a random colour shift of up to this much (D.1).
    slot_noise: float = 1.0     # The learned first slots get noise of this deviation, which fades over the warm-up.
    # Only for the quick preset
    pixels: int = 0             # Training draws this many pixels of each image; 0 draws all.
    edge_focus: float = 0.0     # With --pixels, a pixel near an edge has this much extra chance to be drawn.
    mask_noise: float = 0.0     # With --pixels, the masks' logits get Gumbel noise that rises to this size.
    vector_noise: float = 0.0   # With --pixels, what the variance term covers is decoded with this much noise.
    sparsity: float = 0.0       # Each slot in use has a cost, whose weight rises to this.
    ramp_steps: int = 0         # Mask noise and sparsity rise as in a run of this many steps; 0 means --steps.
    # The optimiser
    steps: int = 100_366        # Train for this many steps; the whole schedule stretches with them.
    batch_size: int = 64        # A batch has this many images, over all processes.
    lr: float = 4e-4            # This is Adam's peak learning rate.
    beta2: float = 0.999        # Adam's mean of the squared gradient decays at this rate.
    muon_lr: float = 0.0        # If this is not 0, Muon trains the weight matrices at this peak learning rate.
    muon_decay: float = 0.0     # Muon's matrices get this weight decay, which a long run needs.
    warmup: int = 10_000        # The learning rate rises over this many steps.
    half_life: int = 100_000    # The learning rate halves in this many steps; 0 means never.
    cooldown: int = 0           # The learning rate falls to 0 over this many last steps.
    clip: float = 0.05          # The gradient's norm is clipped to this.

    durations = "warmup", "half_life", "cooldown", "variance_start"
    architecture = ("dim", "iterations", "channels", "texture_channels", "kernel", "texture_kernel", "stride", "hidden",
                    "learn_frames", "use_scale", "first_scale", "reach", "decoder", "decoder_channels", "texture_width",
                    "decoder_depth", "doublings", "texture_waves", "mask_waves", "gain", "clip_textures", "sobel",
                    "strongest_edge", "edge_power")
    positive = ("dim", "iterations", "channels", "texture_channels", "stride", "hidden", "reach", "decoder_channels",
                "texture_width", "decoder_depth", "edge_power")


# Appendix D.1 and the released code. Datasets that the paper lacks take the nearest one's recipe.
LARGE = dict(channels=64, texture_channels=64, stride=2, decoder_channels=64, texture_width=64, decoder_depth=5,
             doublings=3, variance=0.05, variance_of_shape=True, variance_start=10_000)
PAPER: dict[str, dict[str, Any]] = {
    "tetrominoes": {}, "multi-dsprites": dict(steps=250_446, plain_noise=0.0),
    "textured": dict(size=64, steps=250_446, plain_noise=0.0),
    "clevr6": dict(LARGE, steps=149_878), "clevrtex": dict(LARGE, steps=150_000, plain_noise=0.0)}


def preset(given: dict[str, Any]) -> Config:
    c = data.basics({"model": "disa"} | given)  # dataset, model, preset, source, size and slots
    dataset, model, paper = c["dataset"], c["model"], c["preset"] == "paper"
    c |= PAPER.get(dataset, PAPER["clevrtex"]) if paper else quick(dataset, model, c["size"])
    if model != "disa":
        c |= dict(dim=64, variance=0.0) | (dict(hidden=128, plain_noise=0.0) if paper else {})
    if paper and model == "isa":  # as in ISA's own paper
        c |= dict(learn_frames=dataset not in ("tetrominoes", "clevr6"), use_scale=dataset != "tetrominoes")
    if paper and model == "sa":
        c |= dict(stride=1, doublings=4 if c.get("doublings") else 0)
    return Config.of(c)


def configure(given: dict[str, Any]) -> Config:
    """The settings of a run, from the flags that were given."""
    given = inherited(given, Config)
    c = preset(given).with_flags(given)
    refuse((c.size % 2**c.doublings or c.doublings > c.decoder_depth,
            f"--size must halve {c.doublings} times (--doublings), and --decoder-depth be as large"),
           (c.kernel * c.texture_kernel % 2 == 0, "--kernel and --texture-kernel must be odd"),
           (c.beta2 >= 1, "--beta2 must be less than 1"),
           (not c.pixels and (c.mask_noise or c.edge_focus or c.vector_noise),
            "--pixels 0 needs --mask-noise 0, --edge-focus 0 and --vector-noise 0"))
    data.enough_slots(c, given)
    return c


def build(c: Config) -> Model:
    def decoder(dim: int, width: int, outputs: int, waves: int, band: float = 3) -> Decoder:
        if c.decoder == "pixel":
            return PixelDecoder(dim, width, outputs, c.size, c.decoder_depth, waves, band)
        return ConvDecoder(dim, width, outputs, c.size, c.decoder_depth, c.doublings)

    encoder = Encoder(1 if c.model == "disa" and c.sobel else 3, c.channels, c.size, c.stride, c.kernel)
    if c.model == "sa":
        return SA(encoder, decoder(c.dim, c.decoder_channels, 4, c.texture_waves), c.dim, c.iterations, c.gain)
    attention = InvariantSlotAttention(c.channels, encoder.size, c.dim, c.slots, c.iterations, c.hidden, reach=c.reach,
                                       learn_frames=c.learn_frames, use_scale=c.use_scale, first_scale=c.first_scale)
    if c.model == "isa":
        return ISA(encoder, attention, decoder(c.dim, c.decoder_channels, 4, c.texture_waves), c.dim, c.gain)
    mask_decoder = decoder(c.dim, c.decoder_channels, 1, c.mask_waves, band=1.5)
    texture_encoder = Encoder(3, c.texture_channels, c.size, c.stride, c.texture_kernel)
    texture_decoder = decoder(2 * c.dim, c.texture_width, 3, c.texture_waves)
    return DISA(encoder, attention, mask_decoder, texture_encoder, texture_decoder, c.dim, gain=c.gain,
                use_sobel=c.sobel, strongest_edge=c.strongest_edge, edge_power=c.edge_power,
                clip_textures=c.clip_textures)


# ------------------------------------------------------------------------------------------------
# Only for the `quick` preset: a first reading can skip this section. docs/results.md gives the reasons.


def quick(dataset: str, model: str, size: int) -> dict[str, Any]:
    c = dict(texture_channels=16, texture_kernel=3, stride=2, hidden=32, iterations=4, first_scale=0.6, reach=1.0,
             decoder="pixel", decoder_channels=64, texture_width=48, mask_waves=16, gain=3.0, clip_textures=False,
             variance=0.05, variance_start=400, slot_noise=0.0, pixels=192, edge_focus=3.0, mask_noise=1.5, steps=8500,
             batch_size=16, lr=2e-3, beta2=0.99, muon_lr=5e-3, warmup=100, half_life=0, cooldown=5000, clip=0.03,
             plain_noise=0.6 if dataset in ("tetrominoes", "clevr6") else 0.0)  # their background never changes
    if (dataset, model) == ("tetrominoes", "disa"):
        c |= dict(stride=3, kernel=3, pixels=128, steps=7000, cooldown=4100, lr=1.5e-3, muon_lr=3.5e-3, muon_decay=0.05)
    if (dataset, model) == ("multi-dsprites", "disa"):
        c |= dict(texture_waves=0, texture_width=32, clip_textures=True, variance=0.02, edge_focus=10.0,
                  sparsity=5e-3, lr=1e-3, muon_lr=2.5e-3)
    return c | dict(size=64, stride=4) if size >= 64 else c


def ramp(c: Config, step: int, start: float, end: float) -> float:
    """From 0 to 1, between two shares of the run. A long run must not wait so long, or half-open masks take root."""
    return min(1, max(0, (step / (c.ramp_steps or c.steps) - start) / (end - start)))


def sample_pixels(c: Config, image: Tensor, step: int) -> list[Tensor]:
    """Which pixels to draw (B, P), mostly near a change of colour, and noise for their masks (B, K, P)."""
    change = F.pad(image.diff(dim=2).abs(), (0, 0, 0, 1)) + F.pad(image.diff(dim=3).abs(), (0, 1))
    near_edge = F.max_pool2d(change.amax(dim=1), 5, stride=1, padding=2).flatten(1) > 0.02
    odds = (1 + c.edge_focus * near_edge).cumsum(dim=1)                     # (B, H W)
    where = torch.searchsorted(odds, odds[:, -1:] * torch.rand(len(image), c.pixels, device=image.device))
    # A mask can paint shading by being half open, and dark pixels then go to the background. Noise on the logits
    # makes half-open masks flicker, so they shut. It comes in late, because at first it would make them too large.
    gumbel = -image.new_empty(len(image), c.slots, c.pixels).exponential_().clamp(min=1e-9).log()
    # The variance term can be met by shrinking a vector, which erases nothing. Under noise, small means lost.
    blur = torch.randn(len(image), c.slots, c.dim * (2 if c.model == "disa" else 1), device=image.device)
    blur[..., c.dim :] *= c.variance_of_shape  # a half that the term leaves alone would only lose precision
    return [where, c.mask_noise * ramp(c, step, 0.15, 0.8) * gumbel, c.vector_noise * blur]


def sampled_error(model: Model, slots: Slots, target: Tensor,
                  where: Tensor, flicker: Tensor, blur: Tensor) -> tuple[Tensor, Drawing]:
    drawing = model.decode(slots._replace(vectors=slots.vectors + blur), where)
    noisy = Drawing(drawing.logits + flicker, drawing.textures)
    return F.mse_loss(noisy.image, target.take_along_dim(where[..., None], dim=1)), drawing


def sparsity(c: Config, step: int, logits: Tensor) -> Tensor:
    """Two slots draw a sprite better than one. As sqrt(a) + sqrt(b) > sqrt(a + b), sharing now has a price."""
    areas = logits.softmax(dim=1).mean(dim=2)                               # (B, K)
    return c.sparsity * ramp(c, step, 0.1, 0.3) * ((areas + 1e-4).sqrt().sum(dim=1).mean() - 1)


# ------------------------------------------------------------------------------------------------
# Training


def first_noise(c: Config, image: Tensor, slot_noise: float = 0) -> Tensor:
    """What the slots start from: SA samples them (B, K, D); ISA jitters them, and may sample frames (B, K, D + 4)."""
    noise = torch.randn(len(image), c.slots, c.dim + (0 if c.model == "sa" else 4), device=image.device)
    noise[..., : c.dim] *= 1 if c.model == "sa" else slot_noise
    return noise


def draw_batch(c: Config, pixels: Tensor, step: int) -> list[Tensor]:
    """Everything random in one step, for the whole batch, so that it may be cut into any pieces."""
    image, count, device = pixels / 255, len(pixels), pixels.device         # (B, 3, H, W)
    if c.plain_noise:
        # D.1: a slot can paint a background that never changes for free, so masks spill onto it.
        # Shifting the colours of two images in three makes the background worth a slot of its own.
        shifted = torch.rand(count, 1, 1, 1, device=device) < 2 / 3
        image = (image + c.plain_noise * torch.rand(count, 3, 1, 1, device=device) * shifted).clamp(0, 1)
    # Not in the paper: the code adds noise to the learned first slots, less and less over the warm-up.
    noise = first_noise(c, image, c.slot_noise * max(0, 1 - step / max(1, c.warmup)))
    return [image, noise, *(sample_pixels(c, image, step) if c.pixels else [])]


def schedule(c: Config, step: int) -> float:
    """The learning rate, as a share of its peak: a linear warm-up, times a slow decay or a cool-down."""
    decay = 0.5 ** (step / c.half_life) if c.half_life else 1
    return min(1, step / max(1, c.warmup), (c.steps + 1 - step) / max(1, c.cooldown)) * decay


def train(c: Config) -> None:
    machine = Machine(c)   # the device, the precision, and this process's pieces of each batch
    run = Run(c, machine)  # the folder: log, pictures and checkpoints
    scenes, validation, test = data.for_training(c)
    data.advise_on_photos(c)
    batches = data.Batches([scenes.images], c.batch_size, c.seed, machine)  # step -> [uint8 (B, 3, H, W)]
    torch.manual_seed(c.seed)
    model, device, dtype = machine.place(build(c)), machine.device, machine.dtype
    optimiser = adam(model, c.lr, c.beta2, c.muon_lr, c.muon_decay, dtype)
    scaler = torch.GradScaler(device.type, enabled=dtype == torch.float16)  # bf16 has fp32's range, and needs none
    reconstruct = machine.prepare(Reconstruction(model), draw_batch(c, batches(1)[0], 1))  # torch.compile and DDP
    origin = run.restore(model, [optimiser], scaler, scenes.origin)  # from the folder's checkpoint, if it has one
    trained = Trained(c, preset(c.choices()), model, origin)

    for step in run.steps():  # each step seeds itself, so a resumed run draws the same noise
        batch, centre = draw_batch(c, batches(step)[0], step), None
        if len(machine.cuts) > 1 and c.variance and step >= c.variance_start:
            with torch.no_grad(), machine.autocast():  # in pieces, Eq. 7 needs the mean before the first backward pass
                means = [share * model.encode(*x[:2]).vectors.mean(dim=(0, 1)) for x, share in machine.pieces(batch)]
            centre = machine.mean(torch.stack(means).sum(dim=0))
        for piece, share in machine.pieces(batch):  # the whole batch, with share 1, if it fits in memory
            with torch.autocast(device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False):
                error, vectors, logits = reconstruct(*piece)
            mean = machine.mean(share * vectors.detach().mean(dim=(0, 1))) if centre is None else centre
            loss, variance = objective(c, step, error, vectors, mean) if c.variance else (error, 0)
            loss = loss + sparsity(c, step, logits) if c.sparsity else loss
            scaler.scale(share * loss).backward()  # fp16 would round small gradients to zero
            run.add(share, loss=loss, reconstruction=error, variance=variance)
        scaler.unscale_(optimiser)  # so that the clip sees the true gradient
        norm = nn.utils.clip_grad_norm_(learned(optimiser), c.clip)  # D.1 leaves SA out; the code clips it too
        for group in optimiser.param_groups:
            group["lr"] = schedule(c, step) * group["peak_lr"]
        scaler.step(optimiser)
        scaler.update()
        optimiser.zero_grad(set_to_none=False)  # CUDA graphs need the gradients to stay where they are

        run.log(norm)
        if run.time_to_validate():
            run.validated(metrics.score(trained.read, validation.first(128)))
        if run.time_to_save():
            run.save(trained.picture(validation.images[:6]))
    if run.writes:
        run.finish(trained.score(test))
        metrics.check_memorising(trained.loss, scenes.images, validation.images)


# ------------------------------------------------------------------------------------------------
# Using a trained model, and the paper's experiments


class Trained(FromRun[Config, Model]):
    """Takes images (B, 3, H, W) of any size, as uint8 or as floats in [0, 1]."""

    def forward(self, images: Tensor) -> metrics.Reading:
        """The masks (B, K, H, W) and the slots (B, K, 2D)."""
        masks, slots, error = self.read(images)
        return metrics.Reading(resized(masks, images.shape[2:]), slots, error)

    def encode(self, images: Tensor, shared: bool = False) -> Slots:
        image = self.prepared(images)
        noise = first_noise(self.config, torch.empty(1 if shared else len(image)))  # on the CPU, as on any device
        return self.network.encode(image, noise.to(image.device).expand(len(image), -1, -1))

    def decode(self, slots: Slots) -> Tensor:
        return self.network.decode(slots).image.mT.unflatten(2, (self.config.size, -1))  # (B, 3, H, W)

    def read(self, images: Tensor, *, shared: bool = False) -> metrics.Reading:
        """What gets scored: the decoder's masks, at the model's own size."""
        drawing = self.network.decode(slots := self.encode(images, shared))
        error = (drawing.image - self.prepared(images).flatten(2).mT).square().mean(dim=(1, 2))  # (B,)
        return metrics.Reading(drawing.masks.unflatten(2, (self.config.size, -1)), slots.vectors, error)

    @torch.no_grad()
    def loss(self, images: Tensor) -> float:
        """The median error, as a few misread scenes would make most of a mean."""
        return torch.cat([torch.as_tensor(self.read(x).error) for x in images.split(8)]).median().item()

    def score(self, scenes: data.Scenes) -> dict[str, Any]:
        n = 10 if self.config.model == "sa" or not self.config.learn_frames else 1  # D.1, for models that sample
        return metrics.describe(self, scenes, "decoder") | {"repeats": n} | metrics.score(self.read, scenes, n)

    @torch.no_grad()
    def picture(self, images: Tensor) -> Image.Image:
        """For each image: itself, the edges that DISA's shape encoder sees, its reconstruction, and each slot."""
        drawing, square = self.network.decode(slots := self.encode(images)), images.shape[2:]
        parts = figures.slot_columns(drawing.textures.unflatten(2, square), drawing.masks.unflatten(2, square))
        seen = {"image": (image := self.prepared(images))}
        if isinstance(self.network, DISA) and self.network.use_sobel:
            seen["Sobel"] = (self.network.edges(image) / 2).clamp(max=1).expand_as(image)
        return figures.by_column(figures.tiles(**seen, reconstruction=self.decode(slots)) | parts)


def load(run: str | Path, *, best: bool = False, slots: int | None = None, device: str = "cpu") -> Trained:
    c = read_config(run, Config)
    refuse((c.model != "sa" and slots not in (None, c.slots),
            f"{c.model} learns each of its {c.slots} slots, so --slots cannot change"))
    return Trained(c, preset(c.choices()), build(c)).restore(run, best, slots, device)


def probe(model: Trained, args: Namespace) -> None:
    """Predict shape, colour and material from each half of a slot (Figure 3).

    If the halves have separated, the texture half knows the colour and is at chance on the shape.
    """
    c, (scenes, test) = model.config, data.for_probe(model.config, args)
    scenes = scenes.first(args.scenes or (5000 if c.preset == "quick" else len(scenes)))
    background = test.dataset.startswith("clevrtex")  # there it has a material too, and counts as an object
    (known_slots, known), (new_slots, new) = (metrics.objects(model.read, some, one_to_one=False, background=background)
                                              for some in (scenes, test))
    slots = torch.cat([known_slots, new_slots])                             # (objects, 2D)
    labels = {name: torch.cat([known[name], new[name]]) for name in ("shape", "color", "material") if name in known}
    if test.dataset == "tetrominoes":  # its six colours are classes, stored as three bits
        labels["color"] = labels["color"] @ torch.tensor([1.0, 2, 4])
    raw = {"shape half": slots[:, c.dim :], "texture half": slots[:, : c.dim]} if c.model == "disa" else {}
    raw["whole slot"], train = slots, len(known_slots)
    # The paper probes the raw numbers. But the variance term can shrink a half until its content only seems gone.
    parts = {f"{part}, standardised": metrics.standardised(x, train) for part, x in raw.items()} | raw
    recipe = metrics.DISA_PROBE._replace(steps=min(metrics.DISA_PROBE.steps, 2 * len(scenes)))  # at most 128 epochs
    found = {name: metrics.probe(recipe, [*parts.values()], values, train) for name, values in labels.items()}
    probes = {f"{name} from the {part}": found[name][index] for index, part in enumerate(parts) for name in labels}
    reports.publish(args, metrics.describe(model, test, "decoder") | {"learned_from": len(scenes), "probes": probes})


def edits(model: Model, slots: Slots) -> dict[str, Slots]:
    """The paper's Figures 4 to 7. Nothing here is learned: each edit overwrites a part of the slots."""
    if slots.position is None:
        raise UserError("sa's slots have no parts to edit; use a run of isa or disa")
    area = model.decode(slots).masks.mean(dim=2, keepdim=True)              # (B, K, 1)
    by_size = area.argsort(dim=1, descending=True)
    rank = by_size.argsort(dim=1)                                           # 0: the background, 1: the largest object
    is_object = (rank > 0) & (area > 0.005)
    count = is_object.sum(dim=1, keepdim=True).clamp(min=1)                 # (B, 1, 1)

    # Figure 4: the largest object moves towards the centre, or shrinks.
    heading = -F.normalize(slots.position, dim=2)
    frames = {"moved": slots._replace(position=slots.position + 0.35 * heading * (rank == 1))}
    if slots.scale is not None:
        frames["shrunk"] = slots._replace(scale=slots.scale * (1 - 0.4 * (rank == 1)))
    if isinstance(model, ISA):
        return frames

    def borrowed(x: Tensor, images: int) -> Tensor:
        """Figure 5: each object takes the x (B, K, n) of the next smaller one, so many images further on."""
        their_x, their_order, their_count = (part.roll(-images, dims=0) for part in (x, by_size, count))
        lender = their_order.gather(1, (rank % their_count + 1) % x.shape[1])
        return their_x.take_along_dim(lender, dim=1).where(is_object, x)

    def sampled(x: Tensor) -> Tensor:
        """Figures 6 and 7: a Gaussian around the objects' mean. F.3 tunes its width by hand; we take theirs."""
        mean = (x * is_object).sum(dim=1, keepdim=True) / count
        deviation = (((x - mean) * is_object).square().mean(dim=2).sum() / count.sum()).sqrt()
        return (mean + deviation * torch.randn_like(x)).where(is_object, x)

    def made_of(texture: Tensor, shape: Tensor) -> Slots:
        return slots._replace(vectors=torch.cat([texture, shape], dim=2))

    texture, shape = slots.vectors.chunk(2, dim=2)
    swaps = {}
    for images, whose in enumerate(("swap", "next")):
        swaps[f"{whose} textures"] = made_of(borrowed(texture, images), shape)
        # A frame's two scales hold the object's proportions, so they travel with the shape.
        scale = None if slots.scale is None else borrowed(slots.scale, images)
        swaps[f"{whose} shapes"] = made_of(texture, borrowed(shape, images))._replace(scale=scale)
    new = {"new textures": made_of(sampled(texture), shape), "new shapes": made_of(texture, sampled(shape))}
    return swaps | frames | new


def edit(model: Trained, args: Namespace) -> None:
    """Swap textures and shapes, move and scale objects, and sample new ones: a picture and a GIF."""
    scenes = data.for_run(model.config, args)
    images = scenes.chosen(args.scenes) if args.scenes else scenes.images[:4]
    torch.manual_seed(0)
    ends, pages = edits(model.network, slots := model.encode(images)), []
    still = figures.tiles(image=images / 255, reconstruction=model.decode(slots))
    for progress in torch.linspace(0, 1, 10).tolist():  # each page takes every edit a part of the way
        drawn = {name: model.decode(slots.towards(end, progress)) for name, end in ends.items()}
        pages.append(figures.by_column(still | figures.tiles(**drawn)))
    figures.save(pages[-1], reports.picture_file(args, "edit.png"))
    figures.save_loop(pages, reports.picture_file(args, "edit.gif"))


@cli.plain_errors()
def main() -> None:
    commands = cli.Commands("disa.py", Config)
    commands.add("probe", probe.__doc__).add_argument(
        "--scenes", type=cli.whole, metavar="N", help="Learn from this many scenes, not from all (quick: 5000).")
    commands.add("edit", edit.__doc__, draws=True).add_argument(
        "--scenes", type=cli.whole, nargs="+", metavar="N", help="Edit these scenes, not the first four.")
    command, args = commands.parse()
    if command == "train":
        return train(configure(vars(args)))
    model = load(args.run, best=args.best, slots=args.slots, device=args.device)
    if command == "eval":
        reports.publish(args, model.score(data.for_run(model.config, args)))
    elif command == "segment":
        segment.run(model, args)
    else:
        {"probe": probe, "edit": edit}[command](model, args)


if __name__ == "__main__":
    main()
