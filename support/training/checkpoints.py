"""A run folder's settings and weights, read in ways that cannot run code, and checked for damage."""

import dataclasses
import hashlib
import json
import zipfile
from pathlib import Path
from pickle import UnpicklingError
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from support import UserError
from support.files import atomic
from support.training.settings import Recipe

FORMAT = 2
SHIPPED = Path(__file__).resolve().parents[2] / "pretrained"


class Origin(NamedTuple):
    """What a run's weights were learned from."""

    fingerprint: str = ""  # of all the training images together
    seen: np.ndarray | None = None  # a hash of each, and of those that `--init` had met; None if not recorded
    init: str = ""  # a hash of the weights that `--init` gave


def find(name: str | Path) -> Path:
    """A run's folder. From any working folder, `pretrained/NAME` names a shipped run, unless that path exists."""
    path = Path(name).expanduser()
    if path.parent == Path(SHIPPED.name) and not path.exists() and (SHIPPED / path.name).is_dir():
        return SHIPPED / path.name
    return path


def outputs(run: Path) -> Path:
    """Where commands write: in the run's folder, but never in a shipped one, nor in a user's run of its name."""
    return Path("runs", f"pretrained-{run.resolve().name}") if run.resolve().parent == SHIPPED else run


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error})") from None
    if not isinstance(value, dict):
        raise UserError(f"{path} does not hold a JSON object")
    return value


def read_config[R: Recipe](run: str | Path, settings: type[R]) -> R:
    """A setting that is newer than the folder takes its default."""
    if not ((folder := find(run)) / "config.json").is_file():
        raise UserError(f"{folder} is not a run folder: it has no config.json")
    saved = read_json(folder / "config.json")
    if unknown := saved.keys() - {field.name for field in dataclasses.fields(settings)}:
        raise UserError(
            f"{folder} holds a run of the model {saved.get('model')!r} with the setting {min(unknown)!r}, "
            "which this script does not have: use the script and version that trained it"
        )
    for name, value in saved.items():
        kind = type(getattr(settings, name))
        if not isinstance(value, (int, float) if kind is float else kind):
            raise UserError(f"{folder / 'config.json'} has {value!r} for {name}, which must be a {kind.__name__}")
    saved.setdefault("hold_out", "order")  # before there was this setting, order was the only way
    return settings(**saved)


def inherited(given: dict[str, Any], settings: type[Recipe]) -> dict[str, Any]:
    """The flags, and under them the architecture of `--init`. A run that has begun needs its source no more."""
    if not (init := given.get("init")):
        return given
    own = [Path(given["out"]).expanduser()] if given.get("out") else []
    if not own and not find(init).exists():
        own = sorted(Path("runs").glob(f"*-{given['dataset']}-*-seed{given.get('seed', 0)}"))
    begun = (f for f in own if (f / "checkpoint.pt").exists() and read_json(f / "config.json").get("init") == init)
    source = read_config(next(begun, init), settings)
    names = {"model", "preset", "size", "slots", *settings.architecture} - {*settings.unused}
    return {name: getattr(source, name) for name in names} | given


def read_seen(folder: Path) -> np.ndarray | None:
    try:
        return np.load(folder / "seen.npy")
    except FileNotFoundError, ValueError, EOFError:
        return None


def weights_hash(weights: dict[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for value in weights.values():
        digest.update(value.numpy().tobytes())
    return digest.hexdigest()[:12]


def read_checkpoint(path: Path) -> dict[str, Any]:
    if not path.is_file():
        why = ": the run was not validated yet, or only with collapsed slots" * (path.name == "best.pt")
        raise UserError(f"{path} does not exist{why}")
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load itself checks no checksum
            if archive.testzip():
                raise zipfile.BadZipFile
        state = torch.load(path, map_location="cpu", weights_only=True)
    except zipfile.BadZipFile, UnpicklingError, RuntimeError, EOFError, ValueError:
        raise UserError(f"{path} is cut off, damaged or not a checkpoint") from None
    if not isinstance(state, dict) or state.get("format") not in range(1, FORMAT + 1):
        raise UserError(f"{path} is not a checkpoint of format 1 to {FORMAT}, those that this version reads")
    for index, muon in reversed(list(enumerate(state.get("optimisers", [])))):
        if "betas" not in muon["param_groups"][0]:  # format 1 kept Muon apart, after its Adam
            adam = state["optimisers"][index - 1]
            first = len(adam["param_groups"][0]["params"])
            adam["state"] |= {first + number: value for number, value in muon["state"].items()}
            adam["param_groups"] += [g | {"params": [first + n for n in g["params"]]} for g in muon["param_groups"]]
            del state["optimisers"][index]
    return state


def weights_of(model: nn.Module) -> dict[str, Tensor]:
    """All but the frozen weights, which come from a published model's own files."""
    frozen = {name for name, weight in model.named_parameters() if not weight.requires_grad}
    return {name: value for name, value in model.state_dict().items() if name not in frozen}


def load_weights(model: nn.Module, path: Path) -> dict[str, Any]:
    state = read_checkpoint(path)
    ours = weights_of(model)
    theirs = {name: ours[name] for name in getattr(model, "optional", ())} | state["model"]
    for name in [*ours, *theirs]:
        if name not in ours or name not in theirs or ours[name].shape != theirs[name].shape:
            raise UserError(f"the weights in {path} belong to another architecture: they differ at {name}")
    model.load_state_dict(theirs, strict=False)
    return state


def write_checkpoint(path: Path, state: dict[str, Any]) -> None:
    with atomic(path) as file:
        try:
            torch.save({"format": FORMAT, **state}, file)
        except RuntimeError as error:  # on a full disk, torch buries the system's error under its own
            raise error.__context__ or error from None
