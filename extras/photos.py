"""Find objects in real photos, in minutes on a laptop: Learning to Compose on frozen DINOv2 features.

A small model that must draw pixels spends its slots on colour and light. DINOSAUR (Seitzer et al. 2023) showed the way
out: draw the features of a self-supervised network instead, in which one object's parts are already alike. Here the
encoder reads such features, and the decoders draw them. Read l2c.py first: the encoder and the losses are those.

    photo -> DINOv2 -> principal components -> encoder -> slots -> surrogate -> the same features, at half the side
             (once, and kept on disk)                 \\-> attention -> follows the photo's edges -> masks

Appendix B.7 of Jung et al. 2024 has the frozen DINOv2 too. It decodes pixels, with Stable Diffusion as the judge, in
three long phases; that is stable_l2c.py. This has one short phase, and a judge only if `--prior` asks for one.

The slots need many photos of one kind of scene. Where they fail, k-means on the same features takes over, and
every command says so. docs/photos.md has the scores.

    pip install transformers
    python -m extras.photos --dataset folder --data photos/
    python -m extras.photos segment runs/photos-folder-quick-seed0 photos/

Shapes:  B images   K slots   D numbers a slot   C channels   H, W pixels   h, w patches
"""

from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from scipy.cluster import vq
from torch import Tensor, nn

import data
import l2c
import metrics
from diffusion_decoder import Diffusion, PatchDenoiser, Patches, Transformer, as_image, as_tokens
from extras.stable_l2c import Dino, located, require
from slot_attention import grid
from support import note
from support.datasets import sources
from support.interface import cli, figures, reports, segment
from support.training import FromRun, Machine, Run, adam, inherited, learned, read_config, refuse, resized
from support.training.checkpoints import weights_hash

PATCH = 14  # pixels

# ------------------------------------------------------------------------------------------------
# The model


class Components(nn.Module):
    """The features' first principal components. They say what a thing is; the rest is mostly detail."""

    mean: Tensor
    basis: Tensor

    def __init__(self, channels: int, count: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(channels))
        self.register_buffer("basis", torch.zeros(channels, count))

    def fit(self, features: Tensor) -> None:
        x, count = as_tokens(features).flatten(0, 1).float(), self.basis.shape[1]
        variances, directions = torch.linalg.eigh(x.T.cov())                # in rising order
        # One scale serves all components. Whitening would make faint ones count as much as clear ones.
        self.mean.copy_(x.mean(dim=0))
        self.basis.copy_(directions[:, -count:] / variances[-count:].mean().clamp(min=1e-9).sqrt())

    def forward(self, features: Tensor) -> Tensor:
        x = as_tokens(features).to(self.mean) - self.mean                   # cached features are fp16, and on the CPU
        return as_image(x @ self.basis, features.shape[2])                  # (B, C, h, w)


class HalfSide(Patches):
    """What stands in for the VAE. The decoders draw a quarter as many cells, which is enough to tell objects apart."""

    def encode(self, image: Tensor) -> Tensor:
        return F.avg_pool2d(image, 2)

    def decode(self, latents: Tensor) -> Tensor:
        return F.interpolate(latents.float(), scale_factor=2, mode="bilinear")


class Model(l2c.Model):
    grasp: Tensor
    optional = ("grasp",)  # a checkpoint without it keeps its slots' masks

    def __init__(self, c: Config) -> None:
        side = c.size // (2 * PATCH)

        def transformer() -> Transformer:
            return Transformer(side // 2, c.features, c.dim, c.width, c.depth, c.heads, expansion=c.expansion,
                               gated=True, smooth=True)

        encoder = l2c.SlotEncoder(nn.Conv2d(c.features, c.dim, 1), c.dim, side, c.dim, c.iterations, c.implicit)
        encoder.code = None  # DINOv2's features know their position, and without an embedding any grid will do
        judge = PatchDenoiser(transformer(), c.features) if c.diffusion else nn.Identity()
        super().__init__(encoder, Diffusion(judge, predicts_noise=False), l2c.Surrogate(transformer(), smooth=True))
        self.dino = Dino(c.dino, side)
        refuse((c.features > self.dino.channels, f"--features must be at most {self.dino.channels} for this DINOv2"))
        self.components = Components(self.dino.channels, c.features)
        self.register_buffer("grasp", torch.tensor(1.0))  # the last validation's `Trained.grasp`


def follow_edges(masks: Tensor, image: Tensor) -> Tensor:
    """Coarse masks (B, K, h, w) at the size of the image (B, 3, H, W), with their outlines on its edges.

    A patch that touches an object takes on its features, so masks are too fat. Here each pixel takes a mean over
    its neighbours of similar colour, five times over (after Araslanov and Roth 2020). Nothing is learned.
    """
    side, steps = image.shape[2], {(y * far, x * far) for far, y, x in product((1, 2, 4), (-1, 0, 1), (-1, 0, 1))}

    def neighbours(planes: Tensor) -> list[Tensor]:
        padded = F.pad(planes, (4, 4, 4, 4), mode="replicate")
        return [padded[..., 4 + y :, 4 + x :][..., :side, :side] for y, x in sorted(steps - {(0, 0)})]

    differences = torch.stack([(other - image).abs().mean(dim=1, keepdim=True) for other in neighbours(image)])
    weights, masks = (-differences / 0.02).softmax(dim=0), resized(masks, (side, side))  # (24, B, 1, H, W)
    for _ in range(5):
        before, masks = neighbours(masks), torch.zeros_like(masks)
        for weight, other in zip(weights, before, strict=True):
            masks.addcmul_(weight, other)
    return masks


def explained(masks: Tensor, x: Tensor) -> Tensor:
    """The variance of the features (B, C, h, w) that lies between the segments of the masks (B, K, h, w)."""
    members, x = F.one_hot(masks.flatten(2).argmax(dim=1)).to(x), x.flatten(2)          # (B, h w, K), (B, C, h w)
    # sum_k n_k |mean_k - mean|^2 / sum_k n_k, where the mean is the photo's own
    sums, counts = (x - x.mean(dim=2, keepdim=True)) @ members, members.sum(dim=1, keepdim=True)
    return (sums.square() / counts.clamp(min=1)).sum() / counts.sum()


# ------------------------------------------------------------------------------------------------
# Settings


@dataclass
class Config(l2c.Config):
    """Only the settings that differ from l2c.py's are listed. They were chosen on photos of streets."""

    # The photos and their features
    model: Literal["photos"] = "photos"  # type: ignore[assignment]  # There is one model.
    preset: Literal["quick"] = "quick"   # There is one preset.
    dino: str = "facebook/dinov2-small"  # DINOv2 has this name on the Hugging Face hub, or is in this folder.
    size: int = 448             # Photos are segmented at this side, and trained on at half of it.
    crops: int = 640            # Training sees at least this many crops of the photos, and each photo whole.
    features: int = 48          # This many principal components of the features are kept.

    durations = "warmup", "cooldown", "compose_start"
    architecture = "dino", "features", "dim", "iterations", "width", "depth", "heads", "expansion", "diffusion"
    unused = ("vae", "backbone", "backbone_width", "stride", "space", "denoiser", "denoiser_width", "predict", "gated",
              "dropout", "smooth_places", "waves", "waves_start", "low_noise_weight")


def preset(given: dict[str, Any]) -> Config:
    require("transformers")
    c = data.basics({"model": "photos", "preset": "quick"} | given) | dict(
        size=448, slots=11, dim=64, iterations=4, width=64, depth=1, heads=4, expansion=2, diffusion=0.0, prior=0.0,
        reg=1.0, compose_start=150, prior_group=1, steps=1500, batch_size=16, lr=3e-3, beta2=0.99, muon_lr=4e-3,
        warmup=50, cooldown=750, clip=1.0)
    return Config.of(c)


def configure(given: dict[str, Any]) -> Config:
    given = inherited(given, Config)
    c = preset(given).with_flags({"diffusion": 1.0} | given if given.get("prior") else given)  # a prior needs its judge
    c.dino = located(c.dino)
    refuse((c.size % (4 * PATCH), f"--size must be a multiple of {4 * PATCH}"),
           (c.batch_size % 2, "--batch-size must be even, as images come in pairs"),
           (c.width % (2 * c.heads), "--width must be a multiple of twice --heads"),
           (not c.recon or (c.prior and not c.diffusion), "--recon cannot be 0, nor --diffusion if there is a --prior"),
           (not c.prior_lowest < c.prior_highest <= 1000, "--prior-highest must be above --prior-lowest, up to 1000"),
           (c.beta2 >= 1, "--beta2 must be less than 1"))
    data.enough_slots(c, given)
    return c


# ------------------------------------------------------------------------------------------------
# Training


def cached_features(dino: Dino, scenes: data.Scenes, crops: int = 0) -> Tensor:
    """DINOv2's features (N, C, h, w) of each photo whole, and then of random crops. They are read from disk."""
    count, side, device = max(crops, len(scenes)), scenes.images.shape[2], dino.mean.device

    def parts() -> Iterator[np.ndarray]:
        rng = np.random.default_rng(0)  # every seed gets the same crops, and so shares the cache
        for number in range(count):
            turn, photo = divmod(number, len(scenes))
            crop = int(side * rng.uniform(0.6, 1)) if turn else side
            top, left = rng.integers(side - crop + 1, size=2)
            image = scenes.images[photo, None, :, top : top + crop, left : left + crop].to(device) / 127.5 - 1
            yield dino(image.flip(3) if turn % 2 else image).half().cpu().numpy()

    weights = weights_hash({name: weight.cpu() for name, weight in dino.state_dict().items()})
    source = scenes.split, scenes.images.shape, scenes.fingerprint, count, weights
    return torch.from_numpy(sources.computed(f"{scenes.dataset}-features", source, None, parts(), count))


def train(c: Config) -> None:
    machine = Machine(c)
    run = Run(c, machine)
    scenes, validation, test = data.for_training(c)
    torch.manual_seed(c.seed)
    model, codec, validation = machine.place(Model(c)), HalfSide(), validation.first(64)
    features, watched = cached_features(model.dino, scenes, c.crops), cached_features(model.dino, validation)
    model.components.fit(features[:: -(-len(features) // 256)])  # a checkpoint's own replace them
    batches = data.Batches([features], c.batch_size, c.seed, machine)

    def batch_of(step: int) -> l2c.Batch:
        image = model.components(batches(step)[0])  # to the losses, the features are the image
        return l2c.draw_batch(c, image, codec.encode(image))._replace(image=image.unflatten(0, (-1, 2)))

    optimiser = adam(model, c.lr, c.beta2, c.muon_lr, dtype=machine.dtype)
    scaler = torch.GradScaler(machine.device.type, enabled=machine.dtype == torch.float16)
    compute = machine.prepare(l2c.ComputeLosses(replace(c, stride=1), model, codec), batch_of(1))
    trained = Trained(c, preset(c.choices()), model, run.restore(model, [optimiser], scaler, scenes.origin))

    for step in run.steps():  # l2c.py explains each line
        for piece, share in machine.pieces(batch_of(step)):
            with machine.autocast():
                losses = compute(*piece, compose=step >= c.compose_start)
            loss = c.diffusion * losses.diffusion + c.recon * losses.recon + c.prior * losses.prior + c.reg * losses.reg
            scaler.scale(share * loss).backward()
            run.add(share, loss=loss, **losses._asdict())
        scaler.unscale_(optimiser)
        norm = nn.utils.clip_grad_norm_(learned(optimiser), c.clip)
        for group in optimiser.param_groups:
            group["lr"] = l2c.schedule(c, step) * group["peak_lr"]
        scaler.step(optimiser)
        scaler.update()
        optimiser.zero_grad(set_to_none=False)

        run.log(norm)
        if run.time_to_validate():  # on the coarse features, which are at hand
            scores = metrics.score(trained.attend, replace(validation, images=watched))
            model.grasp.fill_(grasp := trained.grasp(watched[:32]))
            run.validated(scores | {"loss": trained.loss(watched), "grasp": grasp})
        if run.time_to_save():
            run.save(trained.picture(validation.images[:6], watched[:6]))
    if run.writes:
        run.finish(trained.score(test))
        trained.report_failure()
        metrics.check_memorising(trained.loss, features[: len(scenes)], watched)


# ------------------------------------------------------------------------------------------------
# Using a trained model


class Trained(FromRun[Config, Model]):
    """Takes images (B, 3, H, W) of any size, as uint8 or as floats in [0, 1]."""

    def forward(self, images: Tensor) -> metrics.Reading:
        """The masks (B, K, H, W) and the slots (B, K, D)."""
        masks, slots, _ = self.read(images)
        return metrics.Reading(resized(masks, images.shape[2:]), slots, None)

    def attend(self, features: Tensor, shared: bool = False) -> metrics.Reading:
        """The attention (B, K, h, w) and the slots, from DINOv2's features on any grid."""
        c, x = self.config, self.network.components(features)
        noise = torch.randn(1 if shared else len(x), c.slots, c.dim).to(x.device)
        # The slots approach a fixed point. More rounds than training can afford join more parts into wholes.
        (encoder := self.network.encoder).attention.iterations = 4 * c.iterations
        slots, attention = encoder(x, noise.expand(len(x), -1, -1))
        encoder.attention.iterations = c.iterations
        return metrics.Reading(attention.unflatten(2, x.shape[2:]), slots, None)

    def fine_features(self, image: Tensor) -> Tensor:
        """The encoder learned on a grid of half this side. It reads a set of features, so a finer one serves too."""
        return torch.cat([self.network.dino(2 * one - 1, self.config.size // PATCH) for one in image.split(1)])

    def outlined(self, attention: Tensor, image: Tensor) -> Tensor:
        """First at a quarter of the side, where an outline can move far, and then at the whole."""
        attention = follow_edges(attention, F.avg_pool2d(image, 4))
        return torch.cat([follow_edges(*one) for one in zip(attention.split(1), image.split(1), strict=True)])

    def read(self, images: Tensor, *, shared: bool = False) -> metrics.Reading:
        c, features = self.config, self.fine_features(image := self.prepared(images))
        if self.failed:  # no slot describes these segments
            attention, slots = self.clusters(features), image.new_full((len(image), c.slots, c.dim), torch.nan)
        else:
            attention, slots, _ = self.attend(features, shared)
        return metrics.Reading(self.outlined(attention, image), slots, None)

    def clusters(self, features: Tensor, position: float = 9, seed: int = 0) -> Tensor:
        """The baseline, which learns nothing: k-means on each photo's features and places. Masks (B, K, h, w)."""
        x, count = self.network.components(features), self.config.slots
        points = torch.cat([as_tokens(x).cpu(), position * grid(x.shape[2]).expand(len(x), -1, -1)], dim=2)
        centres = [torch.from_numpy(vq.kmeans(one.numpy(), count, iter=5, seed=seed)[0]) for one in points]
        nearest = torch.stack([torch.cdist(*pair).argmin(dim=1) for pair in zip(points, centres, strict=True)])
        return F.one_hot(nearest, count).mT.unflatten(2, x.shape[2:]).to(x)

    @torch.no_grad()
    def grasp(self, features: Tensor) -> float:
        """The variance that the slots' masks explain, as a share of what k-means' do. It needs no labels."""
        x = self.network.components(features)
        return (explained(self.attend(features).masks, x) / explained(self.clusters(features), x)).item()

    @property
    def failed(self) -> bool:
        """Given few scenes, the slots only learn to name the scene, and their masks ignore what is in it."""
        return bool(self.network.grasp < 0.7)

    def report_failure(self) -> None:
        if self.failed:
            note(f"this run's slots found no objects (grasp {self.network.grasp:.2f}), so its masks are k-means' "
                 "and its slots NaN; slots need more photos of one kind of scene (see docs/photos.md)")

    @torch.no_grad()
    def loss(self, features: Tensor) -> float:
        assert self.network.surrogate
        target = HalfSide().encode(self.network.components(features))
        return F.mse_loss(self.network.surrogate(self.attend(features).slots), target).item()

    def score(self, scenes: data.Scenes) -> dict[str, Any]:
        name = {"model": "k-means"} if self.failed else {}  # so that no table credits the slots
        return metrics.describe(self, scenes, "attention") | name | metrics.score(self.read, scenes)

    @torch.no_grad()
    def picture(self, images: Tensor, features: Tensor) -> Image.Image:
        image = F.avg_pool2d(self.prepared(images), 4)
        tiles = figures.tiles(photo=image)
        masks = follow_edges(self.attend(features).masks, image)
        return figures.by_column(tiles | figures.slot_columns(tiles["photo"][:, None], masks))


def load(run: str | Path, *, best: bool = False, slots: int | None = None, device: str = "cpu") -> Trained:
    c = read_config(run, Config)
    (model := Trained(c, preset(c.choices()), Model(c)).restore(run, best, slots, device)).report_failure()
    return model


def kmeans(model: Trained, args: Namespace) -> None:
    """Score a baseline that learns nothing: k-means on each photo's features, with the same outlines."""
    def read(images: Tensor) -> metrics.Reading:
        masks = model.clusters(model.fine_features(image := model.prepared(images)), args.position, args.seed)
        return metrics.Reading(model.outlined(masks, image), torch.empty(0), None)

    scenes = data.for_run(model.config, args)
    results = metrics.describe(model, scenes, "attention") | {"model": "k-means"} | metrics.score(read, scenes)
    reports.show(results, args.json)


@cli.plain_errors()
def main() -> None:
    commands = cli.Commands("python -m extras.photos", Config)
    add = commands.add("kmeans", kmeans.__doc__).add_argument
    add("--position", type=cli.number, default=9, metavar="N", help="A patch's position has this weight.")
    add("--seed", type=cli.whole, default=0, metavar="N", help="The seed sets the first centres.")
    command, args = commands.parse()
    if command == "train":
        return train(configure(vars(args)))
    model = load(args.run, best=args.best, slots=args.slots, device=args.device)
    if command == "eval":
        reports.publish(args, model.score(data.for_run(model.config, args)))
    else:
        {"segment": segment.run, "kmeans": kmeans}[command](model, args)


if __name__ == "__main__":
    main()
