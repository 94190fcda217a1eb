"""The settings that every training script has, and how a preset and flags make a recipe."""

from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from support import UserError


@dataclass
class MachineSettings:
    # Paths and the machine: a resumed run may change these
    data: str = ""  # The dataset's files, if they are on disk already: an archive, a folder or a record file.
    masks: str = ""  # Own masks are in this folder, or have this text in their paths; `none` says there are none.
    hold_out: Literal["name", "order"] = "name"  # Own images go to val and test by name; older runs went by order.
    out: str = ""  # The run folder. By default it is runs/MODEL-DATASET-PRESET-seedN.
    init: str = ""  # A new run starts from the weights of this one, and takes its architecture.
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"  # By default it is the first of cuda, mps and cpu.
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"  # By default it is the hardware's fastest.
    compile: Literal["auto", "on", "off"] = "auto"  # By default torch.compile is on for CUDA, with CUDA graphs.
    accumulate: int = 0  # Each process cuts its batch into this many pieces; 0 means as few as fit in memory.


MAY_CHANGE = {field.name for field in fields(MachineSettings)} | {"vae"}
MOST_SLOTS, LARGEST_SIZE = 255, 1024  # an id is one byte


class Recipe(MachineSettings):
    """What `support/` needs of a script's Config, which declares each of these as a field."""

    dataset: str
    model: str
    preset: str
    source: str
    split: str
    seed: int
    size: int
    slots: int
    steps: int
    batch_size: int
    durations: ClassVar[tuple[str, ...]]  # settings that count steps, which `--steps` stretches
    architecture: ClassVar[tuple[str, ...]]  # settings that give the weights their meaning, which `--init` takes over
    positive: ClassVar[tuple[str, ...]]  # settings that cannot be 0
    unused: ClassVar[tuple[str, ...]] = ()  # inherited settings that are no flags

    @classmethod
    def names(cls) -> list[str]:
        return [field.name for field in fields(cls) if field.name not in cls.unused]

    @classmethod
    def of(cls, preset: dict[str, Any]) -> Self:
        return cls(**{name: preset[name] for name in cls.names() if name in preset})

    def choices(self) -> dict[str, Any]:
        """The four flags that select a preset."""
        return {"dataset": self.dataset, "model": self.model, "preset": self.preset, "source": self.source}

    def with_flags(self, given: dict[str, Any]) -> Self:
        stretch = given.get("steps", self.steps) / self.steps
        config = replace(self, **{name: round(getattr(self, name) * stretch) for name in self.durations} | given)
        for name in "size", "slots", "steps", "batch_size", "lr", "clip", *self.positive:
            refuse((getattr(config, name) <= 0, f"{flag(name)} must be more than 0"))
        within_limits(config.size, config.slots)
        return config

    def changes(self, preset: Self) -> list[str]:
        """The flags that turn the preset into this recipe. For own images, a preset has no number of slots."""
        usual = vars(preset.with_flags({"steps": self.steps})) | {"steps": preset.steps}
        usual["slots"] = None if self.source == "own" else preset.slots
        skipped = {*MAY_CHANGE, "seed", "split"}
        flags = [written(name, v) for name, v in vars(self).items() if v != usual[name] and name not in skipped]
        return [*flags, f"--init {Path(self.init).name}"] if self.init else flags


def within_limits(size: int, slots: int = 1) -> None:
    refuse(
        (
            not 0 < size <= LARGEST_SIZE,
            f"--size must be from 1 to {LARGEST_SIZE}: larger scenes would not fit in memory",
        ),
        (not 0 < slots <= MOST_SLOTS, f"--slots must be from 1 to {MOST_SLOTS}"),
    )


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def written(name: str, value: object) -> str:
    """A setting as it would be typed."""
    return flag(name if value else f"no_{name}") if isinstance(value, bool) else f"{flag(name)} {value}"


def refuse(*rules: tuple[object, str]) -> None:
    """Each rule is whether it is broken, and what to say then."""
    for broken, message in rules:
        if broken:
            raise UserError(message)
