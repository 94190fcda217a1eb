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
    python disa.py eval runs/disa-tetrominoes-quick-seed0

Shapes:  B images   K slots   D numbers in each half   C channels   N feature positions   P pixels
"""

import sys
from dataclasses import dataclass
from functools import partial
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
from isa import ISA, InvariantSlotAttention, pool
from slot_attention import SA, ConvDecoder, Decoder, Drawing, Encoder, PixelDecoder, Slots, float32, mlp
from support import UserError, cli, commands, figures, optimiser, reports
from support.machine import Machine, MachineSettings
from support.runs import Run

# ------------------------------------------------------------------------------------------------
# The model


def sobel(image: Tensor) -> Tensor:
    """How fast the colour changes at each pixel: outlines stay, and flat colour is gone."""
    with float32(image):
        # Not in the paper: the code filters at three times the size, which makes the edges thin.
        x = F.interpolate(image.contiguous(), scale_factor=3, mode="bilinear")  # (B, 3, 3H, 3W)
        # Eq. 8: each kernel is a difference along one axis times a (1, 2, 1) blur along the other.
        dx, dy = x[..., :-2] - x[..., 2:], x[..., :-2, :] - x[..., 2:, :]
        gx = dx[..., :-2, :] + 2 * dx[..., 1:-1, :] + dx[..., 2:, :]        # (B, 3, 3H - 2, 3W - 2)
        gy = dy[..., :-2] + 2 * dy[..., 1:-1] + dy[..., 2:]
        # Eq. 9. The code's kernels are twice the paper's, hence the 4.
        edges = (4 * (gx * gx + gy * gy) + 1e-8).sqrt().mean(dim=1, keepdim=True)
        return F.interpolate(edges, image.shape[2:], mode="bilinear")       # (B, 1, H, W)


class DISA(nn.Module):
    def __init__(self, shape_encoder: Encoder, attention: InvariantSlotAttention, mask_decoder: Decoder,
                 texture_encoder: Encoder, texture_decoder: Decoder, dim: int, *,
                 gain: float = 1, use_sobel: bool = True, clip_textures: bool = True) -> None:
        super().__init__()
        self.dim, self.gain, self.use_sobel, self.clip_textures = dim, gain, use_sobel, clip_textures
        self.shape_encoder, self.attention, self.mask_decoder = shape_encoder, attention, mask_decoder
        self.texture_encoder, self.texture_decoder = texture_encoder, texture_decoder
        channels = texture_encoder.channels
        self.texture_value = nn.Sequential(nn.LayerNorm(channels), nn.Linear(channels, dim))  # v of Eq. 6
        self.texture_code = nn.Linear(2, dim)                                                 # g
        self.texture_mlp = mlp(dim, dim, dim)                                                 # f
        self.texture_head = mlp(dim, 128, dim)                                                # h
        self.decoder_code = nn.Linear(2, 2 * dim)

    def encode(self, image: Tensor, noise: Tensor) -> Slots:
        # Eq. 5: the objects are found from the edges alone, so these vectors know shape, not colour.
        shape = self.attention(self.shape_encoder(sobel(image) if self.use_sobel else image), noise)

        # Eq. 6: S^tex = h(sum_j w_j f(v(X) + g(G^i))). There is no second competition: each slot
        # reads the colours under the attention that it has already won.
        values = self.texture_value(self.texture_encoder(image))[:, None]                # (B, 1, N, D)
        code = self.texture_code(self.attention.relative(self.attention.points, shape))  # (B, K, N, D)
        weights = shape.attention / shape.attention.sum(dim=2, keepdim=True)             # (B, K, N)
        # As in isa.py, f's last layer waits until after the mean.
        pooled = pool(weights, self.texture_mlp[:-1](values + code))                     # (B, K, D)
        with float32(pooled):
            texture = self.texture_head(self.texture_mlp[-1](pooled.float()))            # (B, K, D)
        return shape._replace(vectors=torch.cat([texture, shape.vectors], dim=-1))       # (B, K, 2D)

    def decode(self, slots: Slots, where: Tensor | None = None) -> Drawing:
        locate = partial(self.attention.relative, slots=slots)
        vector, slope = slots.vectors + self.decoder_code.bias, self.decoder_code.weight.T
        # The mask is drawn from the shape half alone, so the shape has to be stored there.
        logits = self.mask_decoder(vector[..., self.dim :], slope[:, self.dim :], locate, where)  # (B, K, P, 1)
        textures = self.texture_decoder(vector, slope, locate, where)                             # (B, K, P, 3)
        # Not in the paper: the code clips DISA's textures, though not those of SA or ISA.
        return Drawing(self.gain * logits[..., 0], textures.clamp(0, 1) if self.clip_textures else textures)


Model = SA | ISA | DISA

# ------------------------------------------------------------------------------------------------
# Settings


@dataclass
class Config(MachineSettings):
    """Every field is a flag. The defaults are the paper's DISA on Tetrominoes."""

    dataset: str = "tetrominoes"                  # one of those that `python data.py --help` lists
    model: Literal["disa", "isa", "sa"] = "disa"  # DISA, or one of its two baselines
    preset: Literal["paper", "quick"] = "paper"   # by default paper on CUDA, and quick on anything else
    source: Literal["official", "generated", "own"] = "official"  # given a choice, quick takes generated
    split: str = "train"       # what to train on; `all` trains and scores on whatever the files hold
    seed: int = 0              # of the first weights, the batches and the noise

    size: int = 35             # the side of an image
    slots: int = 4             # K; by default the dataset's
    dim: int = 32              # D: of each half in DISA, of the whole slot in SA and ISA
    iterations: int = 3        # of slot attention
    channels: int = 32         # of the encoder
    texture_channels: int = 32  # of DISA's texture encoder
    texture_kernel: int = 5    # the texture encoder's kernel, after its first layer
    stride: int = 1            # of the encoders' first layer
    hidden: int = 64           # units of the MLP that makes ISA's keys and values
    learn_frames: bool = True  # learn the first positions and scales, or else sample them
    use_scale: bool = True     # give frames a scale as well as a position
    first_scale: float = 0.1   # the mean scale before the first iteration
    reach: float = 5.0         # scales in one unit of the relative grid
    decoder: Literal["conv", "pixel"] = "conv"  # the paper's convolutions, or an MLP for each pixel
    decoder_channels: int = 32  # the width of a decoder
    texture_width: int = 32    # the width of DISA's texture decoder
    decoder_depth: int = 3     # hidden layers of a decoder
    doublings: int = 0         # conv: how many of them double the resolution
    texture_waves: int = 16    # pixel: sines and cosines for fine texture
    mask_waves: int = 0        # pixel: slower ones, for DISA's masks
    gain: float = 1.0          # multiplies the masks' logits
    clip_textures: bool = True  # clip DISA's textures to [0, 1]

    sobel: bool = True         # off: the shape encoder sees the colours (the ablation of F.1)
    variance: float = 0.32     # lambda of Eq. 7; 0 is the ablation of F.1
    variance_of_shape: bool = False  # penalise the shape half too
    variance_start: int = 0    # the step from which it counts
    plain_noise: float = 0.3   # the largest colour shift of an image (D.1); 0 turns it off
    slot_noise: float = 1.0    # added to the learned first slots, fading over the warm-up
    pixels: int = 0            # how many of each image to draw in training; 0: all
    edge_focus: float = 0.0    # with --pixels: the extra odds of a pixel near an edge
    mask_noise: float = 0.0    # with --pixels: Gumbel noise on the masks' logits, rising from 15% to 80% of the run
    sparsity: float = 0.0      # the weight of a cost for each slot in use, rising from 10% to 30% of the run

    steps: int = 100_366       # also stretches warm-up, half-life, cool-down and variance-start
    batch_size: int = 64       # over all processes
    lr: float = 4e-4           # Adam's peak learning rate
    beta2: float = 0.999       # Adam's memory of the gradient's size
    muon_lr: float = 0.0       # if not 0, Muon trains the weight matrices
    muon_decay: float = 0.0    # their weight decay, which a long run needs
    warmup: int = 10_000       # steps over which the learning rate rises
    half_life: int = 100_000   # steps in which it halves; 0: never
    cooldown: int = 0          # last steps, over which it falls to 0
    clip: float = 0.05         # the gradient's largest norm


# Appendix D.1 and the released code. Datasets that the paper lacks take the nearest one's recipe.
LARGE = dict(channels=64, texture_channels=64, stride=2, decoder_channels=64, texture_width=64, decoder_depth=5,
             doublings=3, variance=0.05, variance_of_shape=True, variance_start=10_000)
PAPER: dict[str, dict[str, Any]] = {
    "tetrominoes": {},
    "multi-dsprites": dict(steps=250_446, plain_noise=0.0),
    "textured": dict(size=64, steps=250_446, plain_noise=0.0),
    "clevr6": dict(LARGE, steps=149_878),
    "clevrtex": dict(LARGE, steps=150_000, plain_noise=0.0),
}
# Ours. docs/results.md gives the reason for each change.
QUICK = dict(
    # Smaller and cheaper, but for one more iteration.
    texture_channels=16, texture_kernel=3, stride=2, hidden=32, iterations=4, first_scale=0.6, reach=1.0,
    decoder="pixel", decoder_channels=64, texture_width=48, mask_waves=16, gain=3.0, clip_textures=False,
    variance=0.05, variance_start=400, plain_noise=0.6, slot_noise=0.0, pixels=192, edge_focus=3.0, mask_noise=1.5,
    steps=8500, batch_size=16, lr=2e-3, beta2=0.99, muon_lr=5e-3, warmup=100, half_life=0, cooldown=5000, clip=0.03)
QUICK_SPRITES = dict(texture_waves=0, texture_width=32, clip_textures=True, variance=0.02, edge_focus=10.0,
                     sparsity=5e-3, lr=1e-3, muon_lr=2.5e-3)


def configure(given: dict[str, Any]) -> Config:
    """The settings of a run, from the flags that were given."""
    preset = data.basics(given)  # dataset, preset, source, size and slots
    dataset, model, paper = preset["dataset"], given.get("model", "disa"), preset["preset"] == "paper"
    if paper:
        preset |= PAPER.get(dataset, PAPER["clevrtex"])
    else:
        preset |= QUICK | (dict(size=64, stride=4) if preset["size"] >= 64 else {})
        preset |= QUICK_SPRITES if (dataset, model) == ("multi-dsprites", "disa") else {}
        if dataset not in ("tetrominoes", "clevr6"):  # only these have a ground that never changes
            preset["plain_noise"] = 0.0
    if model != "disa":
        preset |= dict(dim=64, variance=0.0)
    if paper and model != "disa":
        preset |= dict(hidden=128, plain_noise=0.0)
    if paper and model == "isa":  # as in ISA's own paper
        preset |= dict(learn_frames=dataset not in ("tetrominoes", "clevr6"), use_scale=dataset != "tetrominoes")
    if paper and model == "sa":
        preset |= dict(stride=1, doublings=4 if preset.get("doublings") else 0)

    config: Config = cli.settle(Config, preset, given, durations=("warmup", "half_life", "cooldown", "variance_start"))
    cli.require_positive(config, "size", "slots", "dim", "iterations", "channels", "texture_channels", "stride",
                         "hidden", "reach", "decoder_channels", "texture_width", "decoder_depth", "steps",
                         "batch_size", "lr", "clip")
    cli.refuse(
        (config.size % 2**config.doublings or config.doublings > config.decoder_depth,
         f"--size must halve {config.doublings} times (--doublings), and --decoder-depth be as large"),
        (config.texture_kernel % 2 == 0 or config.beta2 >= 1, "--texture-kernel must be odd, and --beta2 less than 1"),
        (not config.pixels and (config.mask_noise or config.edge_focus),
         "--pixels 0 draws whole images, so it needs --mask-noise 0 and --edge-focus 0"))
    data.enough_slots(config, given)
    return config


def build(c: Config) -> Model:
    def decoder(dim: int, width: int, outputs: int, waves: int, band: float = 3) -> Decoder:
        if c.decoder == "pixel":
            return PixelDecoder(dim, width, outputs, c.size, c.decoder_depth, waves, band)
        return ConvDecoder(dim, width, outputs, c.size, c.decoder_depth, c.doublings)

    encoder = Encoder(1 if c.model == "disa" and c.sobel else 3, c.channels, c.size, c.stride)
    if c.model == "sa":
        return SA(encoder, decoder(c.dim, c.decoder_channels, 4, c.texture_waves), c.dim, c.iterations, c.gain)
    attention = InvariantSlotAttention(c.channels, encoder.size, c.dim, c.slots, c.iterations, c.hidden, reach=c.reach,
                                       learn_frames=c.learn_frames, use_scale=c.use_scale, first_scale=c.first_scale)
    if c.model == "isa":
        return ISA(encoder, attention, decoder(c.dim, c.decoder_channels, 4, c.texture_waves), c.dim, c.gain)
    mask_decoder = decoder(c.dim, c.decoder_channels, 1, c.mask_waves, band=1.5)
    texture_encoder = Encoder(3, c.texture_channels, c.size, c.stride, c.texture_kernel)
    texture_decoder = decoder(2 * c.dim, c.texture_width, 3, c.texture_waves)
    return DISA(encoder, attention, mask_decoder, texture_encoder, texture_decoder, c.dim,
                gain=c.gain, use_sobel=c.sobel, clip_textures=c.clip_textures)


# ------------------------------------------------------------------------------------------------
# Looking at a model, during training and after it. `pixels` are uint8 images (B, 3, H, W).


def first_noise(c: Config, image: Tensor, slot_noise: float = 0) -> Tensor:
    """What the slots start from: SA samples them (B, K, D); ISA shakes them, and may sample frames (B, K, D + 4)."""
    noise = torch.randn(len(image), c.slots, c.dim + (0 if c.model == "sa" else 4), device=image.device)
    if c.model != "sa":
        noise[..., : c.dim] *= slot_noise
    return noise


def encode(c: Config, model: Model, pixels: Tensor) -> tuple[Tensor, Slots]:
    image = pixels.to(next(model.parameters()).device) / 255
    return image, model.encode(image, first_noise(c, pixels).to(image.device))  # the same noise on any device


def read(c: Config, model: Model, pixels: Tensor) -> metrics.Reading:
    """What gets scored: the decoder's masks (B, K, H, W), the slots, and each image's squared error."""
    image, slots = encode(c, model, pixels)
    drawing = model.decode(slots)
    error = (drawing.image - image.flatten(2).mT).square().mean(dim=(1, 2))  # (B,)
    return metrics.Reading(drawing.masks.unflatten(2, (c.size, c.size)), slots.vectors, error)


def score(run: commands.Trained, scenes: data.Scenes) -> dict[str, Any]:
    repeats = 10 if run.config.model == "sa" or not run.config.learn_frames else 1  # D.1, for models that sample
    scores = metrics.score(partial(read, run.config, run.model), scenes, repeats)
    return metrics.describe(run, scenes, "decoder") | {"repeats": repeats} | scores


@torch.no_grad()
def draw(c: Config, model: Model, pixels: Tensor) -> Image.Image:
    """For each image: itself, its reconstruction, the masks, and what each slot drew."""
    image, slots = encode(c, model, pixels)
    drawing, square = model.decode(slots), (c.size, c.size)
    pictures = {"image": image.permute(0, 2, 3, 1), "reconstruction": drawing.image.unflatten(1, square)}
    return figures.by_column(pictures | figures.slot_columns(drawing.textures.unflatten(2, square),
                                                             drawing.masks.unflatten(2, square)))


# With these parts, support/commands.py provides the flags, `eval` and `segment`.
SCRIPT = commands.Script("disa.py", Config, configure, build, data.for_run, read, score)

# ------------------------------------------------------------------------------------------------
# Training


def ramp(c: Config, step: int, start: float, end: float) -> float:
    """From 0 to 1, between two shares of the run."""
    return min(1, max(0, (step / c.steps - start) / (end - start)))


def draw_batch(c: Config, image: Tensor, step: int) -> list[Tensor]:
    """Everything random in one step, for the whole batch, so that it may be cut into any pieces.

    It gives the image in [0, 1] and the slots' noise; with --pixels, also which pixels to draw and their masks' noise.
    """
    image, count, device = image / 255, len(image), image.device            # (B, 3, H, W)
    if c.plain_noise:
        # D.1: a slot can paint a ground that never changes for free, so masks spill onto it.
        # Shifting the colours of two images in three makes the ground worth a slot of its own.
        shifted = torch.rand(count, 1, 1, 1, device=device) < 2 / 3
        image = (image + c.plain_noise * torch.rand(count, 3, 1, 1, device=device) * shifted).clamp(0, 1)
    # Not in the paper: the code shakes the learned first slots, less and less over the warm-up.
    noise = first_noise(c, image, c.slot_noise * max(0, 1 - step / max(1, c.warmup)))
    if not c.pixels:
        return [image, noise]

    # The rest is the `quick` preset's. It draws only some pixels, mostly near a change of colour.
    change = F.pad(image.diff(dim=2).abs(), (0, 0, 0, 1)) + F.pad(image.diff(dim=3).abs(), (0, 1))
    near_edge = F.max_pool2d(change.amax(dim=1), 5, stride=1, padding=2).flatten(1) > 0.02
    odds = (1 + c.edge_focus * near_edge).cumsum(dim=1)                     # (B, H W)
    where = torch.searchsorted(odds, odds[:, -1:] * torch.rand(count, c.pixels, device=device))  # (B, P)
    # A mask can paint shading by being half open, and dark pixels then go to the ground. Noise on
    # the logits makes half-open masks flicker, so they shut. It comes in late, because at first it
    # would make them err on the safe side: too large.
    gumbel = -torch.empty(count, c.slots, c.pixels, device=device).exponential_().clamp(min=1e-9).log()
    return [image, noise, where, c.mask_noise * ramp(c, step, 0.15, 0.8) * gumbel]


class Reconstruction(nn.Module):
    """All the heavy work of a step, as one module, to be compiled and shared among GPUs."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, image: Tensor, noise: Tensor,
                where: Tensor | None = None, flicker: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """The squared error, the slots (B, K, 2D), and the masks' logits (B, K, P) before any flicker."""
        slots = self.model.encode(image, noise)
        drawing, target = self.model.decode(slots, where), image.flatten(2).mT  # (B, P, 3)
        logits = drawing.logits
        if where is not None and flicker is not None:
            drawing = drawing._replace(logits=logits + flicker)
            target = target.take_along_dim(where[..., None], dim=1)
        return F.mse_loss(drawing.image, target), slots.vectors, logits


def variance_term(c: Config, vectors: Tensor, centre: Tensor) -> Tensor:
    """Eq. 7: the variance of each number over all slots of the batch, averaged over the numbers.

    Pulled together, two red pieces of different shapes end up with the same texture vector.
    `centre` is the whole batch's mean. It needs no gradient, as deviations from a mean sum to zero.
    """
    count = c.batch_size * c.slots
    variance = (vectors - centre).square().mean(dim=(0, 1)) * count / max(1, count - 1)  # (2D,)
    return variance[: c.dim].mean() + (variance[c.dim :].mean() if c.variance_of_shape and c.model == "disa" else 0)


@torch.no_grad()
def batch_centre(model: Model, image: Tensor, noise: Tensor, machine: Machine) -> Tensor:
    """A batch that is cut into pieces needs its mean before the first backward pass: encode it once more."""
    with machine.autocast():
        means = [weight * model.encode(image[cut], noise[cut]).vectors.mean(dim=(0, 1))
                 for cut, weight in machine.pieces()]
    return machine.mean(torch.stack(means).sum(dim=0))


def train(c: Config) -> None:
    machine = Machine(c)   # the device, the precision, and this process's pieces of each batch
    run = Run(c, machine)  # the folder: log, pictures and checkpoints
    scenes, validation, test = data.for_training(c)
    batches = data.Batches([scenes.images], c.batch_size, c.seed, machine)  # step -> [uint8 (B, 3, H, W)]
    torch.manual_seed(c.seed)
    model = machine.place(build(c))
    optimisers = optimiser.build(model, c.lr, c.muon_lr, c.beta2, c.muon_decay)
    # The same module, compiled and shared among GPUs. A trial batch shows how many images fit in memory.
    reconstruct = machine.prepare(Reconstruction(model), c.batch_size, draw_batch(c, batches(1)[0], 1))
    run.restore(model, optimisers, scenes.fingerprint)  # if the folder holds a checkpoint, go on from it

    for step in run.steps():  # each step seeds itself, so a resumed run draws the same noise
        # The schedule: a linear warm-up, times a slow decay (paper) or a cool-down (quick).
        rate = min(1, step / max(1, c.warmup), (c.steps + 1 - step) / max(1, c.cooldown))
        rate *= 0.5 ** (step / c.half_life) if c.half_life else 1
        strength = c.variance if step >= c.variance_start else 0

        batch = draw_batch(c, batches(step)[0], step)
        centre = batch_centre(model, batch[0], batch[1], machine) if strength and len(machine.cuts) > 1 else None
        for cut, weight in machine.pieces():  # the whole batch, with weight 1, unless it is too large for the memory
            with machine.autocast():
                reconstruction, vectors, logits = reconstruct(*(part[cut] for part in batch))
            losses = {"reconstruction": reconstruction}
            if c.variance:
                mean = machine.mean(weight * vectors.detach().mean(dim=(0, 1))) if centre is None else centre
                losses["variance"] = variance_term(c, vectors, mean)
            # Eq. 7: L = L_rec + lambda Var(S^tex)
            loss = reconstruction + strength * losses.get("variance", 0)
            if c.sparsity:
                # Ours, not the paper's. Two slots draw a sprite better than one, until long training
                # has sharpened the decoder. As sqrt(a) + sqrt(b) > sqrt(a + b), sharing now has a price.
                areas = logits.softmax(dim=1).mean(dim=2)                   # (B, K)
                loss = loss + c.sparsity * ramp(c, step, 0.1, 0.3) * ((areas + 1e-4).sqrt().sum(dim=1).mean() - 1)
            machine.backward(weight * loss)
            run.add(weight, loss=loss, **losses)
        machine.clip(optimisers, c.clip)  # D.1 gives the clip for ISA and DISA; the code clips SA too
        machine.step(optimisers, rate)

        run.log()
        if run.time_to_validate():
            run.validated(metrics.score(partial(read, c, model), validation.first(128)))
        if run.time_to_save():
            run.save(draw(c, model, validation.images[:6]))

    SCRIPT.finish(run, test)


# ------------------------------------------------------------------------------------------------
# The paper's experiments on a trained model


def probe(script: commands.Script, parser: cli.Parser) -> None:
    """Predict shape, colour and material from each half of a slot (Figure 3).

    If the halves have separated, the texture half knows the colour and is at chance on the shape.
    """
    commands.add_data_flags(parser)
    parser.add_argument("--scenes", type=cli.whole, metavar="N", help="to learn from; by default all (quick: 5000)")
    args = parser.parse_args()
    run = script.open(args)
    c, test = run.config, data.for_run(run.config, args)
    if test.split != "all":
        scenes = data.for_run(c, args, "train")
    else:  # such a file has no training split beside it, so the probe learns from the run's own scenes
        scenes = data.load(c.dataset, c.split, c.data, source=c.source, size=c.size)
    same = scenes.fingerprint == test.fingerprint and (test.source != "generated" or test.split in ("train", "all"))
    if same or scenes.dataset != test.dataset:
        raise UserError("a probe learns from a dataset's train split, and must be scored on other scenes of it")
    scenes = scenes.first(args.scenes or (5000 if c.preset == "quick" else len(scenes)))

    # On CLEVRTex the ground has a material too, and counts as an object.
    with_ground = test.dataset.startswith("clevrtex")
    find = partial(metrics.objects, partial(read, c, run.model), one_to_one=False, background=with_ground)
    (known_slots, known), (new_slots, new) = find(scenes), find(test)
    slots = torch.cat([known_slots, new_slots])                             # (objects, 2D)
    labels = {name: torch.cat([known[name], new[name]]) for name in ("shape", "color", "material") if name in known}
    if test.dataset == "tetrominoes":  # its six colours are classes, stored as three bits
        labels["color"] = labels["color"] @ torch.tensor([1.0, 2, 4])
    parts = {"shape half": slots[:, c.dim :], "texture half": slots[:, : c.dim]} if c.model == "disa" else {}
    probes = {f"{name} from the {part}": metrics.probe(metrics.DISA_PROBE, numbers, values, len(known_slots))
              for name, values in labels.items() for part, numbers in (parts | {"whole slot": slots}).items()}
    reports.publish(args, metrics.describe(run, test, "decoder") | {"learned_from": len(scenes), "probes": probes})


def edits(model: ISA | DISA, slots: Slots) -> dict[str, Slots]:
    """The paper's Figures 4 to 7. Nothing here is learned: each edit overwrites a part of the slots."""
    assert slots.position is not None
    area = model.decode(slots).masks.mean(dim=2, keepdim=True)              # (B, K, 1)
    by_size = area.argsort(dim=1, descending=True)
    rank = by_size.argsort(dim=1)                                           # 0: the ground, 1: the largest object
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


@torch.no_grad()
def edit(script: commands.Script, parser: cli.Parser) -> None:
    """Swap textures and shapes, move and scale objects, and sample new ones: a picture and a GIF."""
    commands.add_data_flags(parser, draws=True)
    parser.add_argument("--scenes", type=cli.whole, nargs="+", metavar="N", help="by default the first four")
    args = parser.parse_args()
    run = script.open(args)
    c, model, folder = run.config, run.model, commands.picture_folder(args)
    if isinstance(model, SA):
        raise UserError("sa's slots have no parts to edit; use a run of isa or disa")
    scenes = data.for_run(c, args)
    torch.manual_seed(0)
    image, slots = encode(c, model, commands.pick_scenes(scenes, args.scenes) if args.scenes else scenes.images[:4])
    square, ends = (c.size, c.size), edits(model, slots)
    still = {"image": image.permute(0, 2, 3, 1), "reconstruction": model.decode(slots).image.unflatten(1, square)}

    def page(progress: float) -> Image.Image:
        """Every edit, taken a part of the way."""
        columns = dict(still)
        for name, end in ends.items():
            parts = zip(slots, end, strict=True)
            between = Slots._make(None if a is None or b is None else a.lerp(b, progress) for a, b in parts)
            columns[name] = model.decode(between).image.unflatten(1, square)
        return figures.by_column(columns)

    pages = [page(progress) for progress in torch.linspace(0, 1, 10).tolist()]
    figures.save(pages[-1], folder / "edit.png")
    figures.save_loop(pages, folder / "edit.gif")
    print(folder / "edit.png", folder / "edit.gif", sep="\n")


if __name__ == "__main__":
    commands.main(SCRIPT, train, probe=probe, edit=edit)
