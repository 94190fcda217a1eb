"""Learning to Compose on real photos (Jung et al. 2024, appendix B.7).

Photos are too varied to learn both seeing and drawing from a few thousand of them. So the encoder's
backbone is a frozen DINOv2, and the denoiser is Stable Diffusion, which reads slots where it used to
read words. Only its key and value maps for those words are tuned. Read l2c.py first: Slot Attention,
the surrogate and the four losses are those. What is new is that they train in turn.

    phase   steps     losses      what learns
      1     200,000   L_Diff      Slot Attention, the map from slots to words, the keys and values
      2     140,000   L_Recon     the surrogate alone, on slots that now stand still
      3     100,000   all four    all of these

    pip install -e ".[stable]"
    python -m extras.stable_l2c --dataset bdd100k --data BDD100K
    python -m extras.stable_l2c --dataset folder --data photos/ --model stable-lsd    phase 1 alone

Shapes:  B images   K slots   D numbers a slot   C channels   H, W pixels
"""

from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import data
import l2c
import metrics
from diffusion_decoder import LEVELS, Diffusion, as_image
from support import UserError
from support.interface import cli
from support.training import Machine, Run, adam, inherited, learned, read_config, refuse

# ------------------------------------------------------------------------------------------------
# The two published models. Their frozen weights stay out of checkpoints, and neither has dropout.


def require(*packages: str) -> None:
    refuse((not all(map(find_spec, packages)), f"this script needs more packages: pip install {' '.join(packages)}"))


def located(name: str) -> str:
    """A name on the hub, or a folder's whole path, so that a run finds it from any working folder."""
    return str(folder.resolve()) if (folder := Path(name).expanduser()).is_dir() else name


def published(kind: Any, name: str, flag: str, **options: Any) -> Any:
    """From the Hugging Face hub or from a folder."""
    try:
        return kind.from_pretrained(name, **options)
    except (OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        raise UserError(f"{name} could not be loaded; name a folder that holds it with {flag} ({reason})") from None


class Dino(nn.Module):
    """DINOv2 (Oquab et al. 2023) as a backbone: one feature for each patch of 14 x 14 pixels."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, name: str, side: int) -> None:
        from transformers import AutoConfig, Dinov2Model

        super().__init__()
        if (kind := published(AutoConfig, name, "--dino", trust_remote_code=False).model_type) != "dinov2":
            raise UserError(f"--dino {name} is a model of the kind {kind}, not dinov2")
        # On CUDA, transformers would otherwise fetch kernels from the hub in the middle of a run.
        self.vit = published(Dinov2Model, name, "--dino", use_safetensors=True, dtype=torch.float32, use_kernels=False)
        self.vit.requires_grad_(False)
        self.side, self.channels = side, self.vit.config.hidden_size
        # It was trained on colours that were standardised by ImageNet's.
        self.register_buffer("mean", torch.tensor([0.485, 0.456, 0.406])[:, None, None], persistent=False)
        self.register_buffer("deviation", torch.tensor([0.229, 0.224, 0.225])[:, None, None], persistent=False)

    def forward(self, image: Tensor, side: int = 0) -> Tensor:
        """Images (B, 3, H, W) in [-1, 1] are resized so that there are side x side patches."""
        side = side or self.side
        image = F.interpolate((image + 1) / 2, side * self.vit.config.patch_size, mode="bilinear", antialias=True)
        tokens = self.vit((image - self.mean) / self.deviation).last_hidden_state  # (B, 1 + side^2, C)
        return as_image(tokens[:, 1:], side)  # the first token stands for the whole image


class StableDenoiser(nn.Module):
    """Stable Diffusion's U-Net, as the `denoiser(noisy, t, slots)` of diffusion_decoder.py: it predicts the noise."""

    alpha_bar: Tensor

    def __init__(self, name: str, dim: int, tune: bool) -> None:
        from diffusers import DDPMScheduler, UNet2DConditionModel

        super().__init__()
        # The U-Net knows only the noise levels that it was trained on, and they are not L2C's.
        schedule = published(DDPMScheduler, name, "--stable-diffusion", subfolder="scheduler")
        self.register_buffer("alpha_bar", schedule.alphas_cumprod, persistent=False)
        self.predicts = schedule.config.prediction_type
        self.unet = published(UNet2DConditionModel, name, "--stable-diffusion", subfolder="unet",
                              use_safetensors=True, low_cpu_mem_usage=False)
        if (len(self.alpha_bar) != LEVELS or self.predicts not in ("epsilon", "v_prediction")
                or self.unet.config.in_channels != 4 or self.unet.config.addition_embed_type):
            raise UserError(f"--stable-diffusion {name} is not a text-to-image model of version 1 or 2")
        # B.7, after Kumari et al. 2023: `attn2` is the cross-attention, and only its keys and values learn.
        for key, weight in self.unet.named_parameters():
            weight.requires_grad_(tune and key.endswith(("attn2.to_k.weight", "attn2.to_v.weight")))
        self.as_words = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, self.unet.config.cross_attention_dim))

    def forward(self, noisy: Tensor, t: Tensor, slots: Tensor) -> Tensor:
        guess = self.unet(noisy, t, encoder_hidden_states=self.as_words(slots)).sample.float()
        if self.predicts == "epsilon":
            return guess
        # Version 2 may predict v = signal noise - sigma clean. As noisy = signal clean + sigma noise,
        # and signal^2 + sigma^2 = 1, the noise is signal v + sigma noisy.
        alpha_bar = self.alpha_bar[t][:, None, None, None]
        return alpha_bar.sqrt() * guess + (1 - alpha_bar).sqrt() * noisy


# ------------------------------------------------------------------------------------------------
# Settings


@dataclass
class Config(l2c.Config):
    """B.7 gives only the models and the phases. Sizes are those of Stable-LSD's code, and the rest is L2C's."""

    # The published models, and the phases
    dataset: str = "bdd100k"    # `python data.py --help` lists the datasets.
    model: Literal["stable-l2c", "stable-lsd"] = "stable-l2c"  # type: ignore[assignment]  # The baseline is phase 1.
    dino: str = "facebook/dinov2-base"  # DINOv2 has this name on the Hugging Face hub, or is in this folder.
    stable_diffusion: str = "stable-diffusion-v1-5/stable-diffusion-v1-5"  # This names version 1 or 2, or its folder.
    tune_keys: bool = True      # The cross-attention's keys and values learn; Stable-LSD leaves them frozen.
    size: int = 256             # Images are resized to this side.
    stride: int = 8             # Features are this many pixels apart.
    dim: int = 768              # A slot has D numbers.
    iterations: int = 5         # Slot attention runs for this many rounds.
    steps: int = 440_000        # All phases together have this many steps; each stretches with them.
    first_phase: int = 200_000  # Auto-encoding takes this many steps.
    second_phase: int = 140_000  # Then the surrogate trains alone for this many steps.

    durations = "warmup", "cooldown", "first_phase", "second_phase"
    architecture = *l2c.Config.architecture, "dino", "stable_diffusion", "tune_keys"
    unused = ("backbone", "backbone_width", "features", "space", "denoiser", "denoiser_width", "predict",
              "waves", "waves_start", "low_noise_weight", "compose_start")


# Ours: small enough to try on a laptop, apart from Stable Diffusion itself. It has not been tuned.
QUICK = dict(dino="facebook/dinov2-small", size=128, dim=192, width=128, depth=2, heads=4, dropout=0.0,
             smooth_places=True, prior_group=1, steps=2200, first_phase=1000, second_phase=700, batch_size=4, lr=3e-4,
             warmup=50)


def preset(given: dict[str, Any]) -> Config:
    require("transformers", "diffusers")
    c = data.basics({"model": "stable-l2c"} | given)
    c |= QUICK if c["preset"] == "quick" else {"size": 256}
    if c["model"] == "stable-lsd":  # B.7's baseline has as many steps as phases 1 and 3 together
        steps = 1500 if c["preset"] == "quick" else 300_000
        c |= dict(steps=steps, first_phase=steps, second_phase=0, recon=0.0, prior=0.0, reg=0.0, share_init=False)
    return Config.of(c)


def configure(given: dict[str, Any]) -> Config:
    given = inherited(given, Config)
    c = preset(given).with_flags(given)
    c.dino, c.stable_diffusion = located(c.dino), located(c.stable_diffusion)
    l2c.check(c)
    refuse(
        (c.batch_size % 2, "--batch-size must be even, as images come in pairs"),
        (c.model == "stable-lsd" and (c.recon or c.prior or c.reg or c.first_phase < c.steps),
         "stable-lsd is the first phase alone, with no --recon, --prior or --reg"),
        (c.model == "stable-l2c" and not c.recon, "--recon 0 leaves the surrogate untrained"))
    data.enough_slots(c, given)
    return c


def build(c: Config) -> l2c.Model:
    dino, denoiser = Dino(c.dino, c.size // c.stride), StableDenoiser(c.stable_diffusion, c.dim, c.tune_keys)
    encoder = l2c.SlotEncoder(dino, dino.channels, dino.side, c.dim, c.iterations, c.implicit)
    diffusion = Diffusion(denoiser)
    diffusion.alpha_bar = denoiser.alpha_bar
    return l2c.Model(encoder, diffusion, l2c.build_surrogate(c) if c.model == "stable-l2c" else None)


# ------------------------------------------------------------------------------------------------
# Training


class PhasedLosses(l2c.ComputeLosses):
    def forward(self, *pairs: Tensor, phase: int = 3) -> l2c.Losses:  # type: ignore[override]
        if phase == 3:
            return super().forward(*pairs)
        batch, model = l2c.Batch(*(part.flatten(0, 1) for part in pairs)), self.model
        with torch.set_grad_enabled(phase == 1):
            slots, _ = model.encoder(batch.image, batch.slot_noise)         # (B, K, D)
        if phase == 1:
            return l2c.Losses(model.diffusion.loss(batch.latents, batch.t, batch.noise, slots))  # Eq. 4
        assert model.surrogate
        return l2c.Losses(recon=F.mse_loss(model.surrogate(slots), batch.latents))               # Eq. 7


def train(c: Config) -> None:
    machine = Machine(c)
    run = Run(c, machine)
    scenes, validation, test = data.for_training(c)
    torch.manual_seed(c.seed)
    model = machine.place(build(c)).train()  # published models arrive in eval mode, and a change would recompile
    batches, codec = l2c.training_data(c, scenes, machine), l2c.load_codec(c.space, c.vae, machine.device)
    # Each part has an optimiser of its own. With a shared one, momentum would keep a resting part moving.
    parts = filter(None, [nn.ModuleList([model.encoder, model.diffusion]), model.surrogate])
    optimisers = [adam(part, c.lr, c.beta2, c.muon_lr, dtype=machine.dtype) for part in parts]
    scaler = torch.GradScaler(machine.device.type, enabled=machine.dtype == torch.float16)
    compute = machine.prepare(PhasedLosses(c, model, codec), l2c.draw_batch(c, *batches(1)), some_idle=True)
    origin = run.restore(model, optimisers, scaler, scenes.origin)
    trained = l2c.Trained(c, preset(c.choices()), model, origin)

    ends = c.first_phase, c.first_phase + c.second_phase
    for step in run.steps():  # l2c.py explains each line
        phase = 1 + sum(step > end for end in ends)
        for piece, share in machine.pieces(l2c.draw_batch(c, *batches(step))):
            with machine.autocast():
                losses = compute(*piece, phase=phase)
            loss = c.diffusion * losses.diffusion + c.recon * losses.recon + c.prior * losses.prior + c.reg * losses.reg
            scaler.scale(share * loss).backward()
            run.add(share, loss=loss, **losses._asdict())
        active = optimisers if phase == 3 else [optimisers[phase - 1]]
        for optimiser in active:
            scaler.unscale_(optimiser)
        norm = nn.utils.clip_grad_norm_(learned(*active), c.clip)
        if scaler.is_enabled():  # the clip spreads an overflow to both parts, but only the one that had it skips
            for weight in learned(*active):
                weight.grad.nan_to_num_(0, 0, 0)  # type: ignore[union-attr]
        for optimiser in active:
            for group in optimiser.param_groups:
                group["lr"] = l2c.schedule(c, step) * group["peak_lr"]
            scaler.step(optimiser)
            optimiser.zero_grad(set_to_none=False)
        scaler.update()

        run.log(norm, now=step in ends)  # no row of the log mixes two phases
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
    command, args = l2c.command_line("python -m extras.stable_l2c", Config, l2c.compose)
    if command == "train":
        return train(configure(vars(args)))
    l2c.use(load(args.run, best=args.best, slots=args.slots, device=args.device), command, args)


if __name__ == "__main__":
    main()
