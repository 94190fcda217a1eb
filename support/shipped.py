"""The trained runs that come with the code, in a checkout and in an installed package alike."""

from pathlib import Path

FOLDER = Path(__file__).resolve().parents[1] / "pretrained"


def find(name: str) -> Path:
    """A run's folder. From any working folder, `pretrained/NAME` names a shipped run, unless that path exists."""
    path = Path(name).expanduser()
    if path.parent == Path(FOLDER.name) and not path.exists() and (FOLDER / path.name).is_dir():
        return FOLDER / path.name
    return path


def outputs(run: Path) -> Path:
    """Where commands write: in the run's folder, but never in a shipped one, nor in a user's run of its name."""
    return Path("runs", f"pretrained-{run.resolve().name}") if run.resolve().parent == FOLDER else run
