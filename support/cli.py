"""The command line: a dataclass's fields become flags, and their comments become the help."""

import argparse
import dataclasses
import inspect
import math
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, NoReturn, get_args, get_origin, get_type_hints

from support import UserError


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, description: str | None) -> None:
        super().__init__(
            prog,
            description=inspect.cleandoc(description or ""),
            allow_abbrev=False,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see `{self.prog} --help`)")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def written(name: str, value: Any) -> str:
    """A setting as it would be typed."""
    return flag(name if value else f"no_{name}") if isinstance(value, bool) else f"{flag(name)} {value}"


def whole(text: str) -> int:
    if not re.fullmatch(r"\d[\d_]{0,17}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 0 or more")
    return int(text)


def number(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of 0 or more")
    return float(text)


def setting_names(settings: Any) -> list[str]:
    """A dataclass's fields, less those that it inherits and lists as `unused`."""
    return [field.name for field in dataclasses.fields(settings) if field.name not in getattr(settings, "unused", ())]


def add_flags(parser: Parser, settings: type, only: tuple[str, ...] = ()) -> None:
    """A flag that is not given is absent from the result, so that a preset can fill it in."""
    source = "".join(inspect.getsource(cls) for cls in settings.__mro__[-2::-1])
    comments = dict(re.findall(r"^    (\w+): [^#\n]*(?:# type: \S+ +)?# (.*)$", source, re.MULTILINE))
    for name, kind in get_type_hints(settings).items():
        if name not in setting_names(settings) or (only and name not in only):
            continue
        options: dict[str, Any]
        if kind is bool:
            options = {"action": argparse.BooleanOptionalAction}
        elif get_origin(kind) is Literal:
            options = {"choices": get_args(kind)}
        else:
            options = {"type": {str: str, int: whole, float: number}[kind], "metavar": "TEXT" if kind is str else "N"}
        parser.add_argument(flag(name), default=argparse.SUPPRESS, help=comments[name].replace("%", "%%"), **options)


def require_positive(config: Any, *names: str) -> None:
    for name in names:
        if getattr(config, name) <= 0:
            raise UserError(f"{flag(name)} must be more than 0")


def refuse(*rules: tuple[Any, str]) -> None:
    """Each rule is whether it is broken, and what to say then."""
    for broken, message in rules:
        if broken:
            raise UserError(message)


def settle(settings: Any, preset: dict[str, Any], given: dict[str, Any], durations: tuple[str, ...]) -> Any:
    """Defaults, then the preset, then the flags. `--steps` stretches the `durations` with it."""
    config = settings(**{name: preset[name] for name in setting_names(settings) if name in preset})
    stretch = given.get("steps", config.steps) / config.steps
    stretched = {name: round(getattr(config, name) * stretch) for name in durations}
    return dataclasses.replace(config, **{**stretched, **given})


@contextmanager
def plain_errors() -> Iterator[None]:
    """What the user can put right ends in one sentence. A fault of ours keeps its traceback."""
    try:
        yield
    except UserError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        sys.exit(f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def note(text: str) -> None:
    """Remarks go to standard error, which leaves standard output to results."""
    print(text, file=sys.stderr, flush=True)
