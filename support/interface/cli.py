"""The command line: a dataclass's fields become flags, and their comments become the help."""

import argparse
import inspect
import math
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, NoReturn, get_args, get_origin, get_type_hints

import torch

from support import UserError
from support.training.checkpoints import find
from support.training.settings import Recipe, flag


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, description: str | None) -> None:
        super().__init__(prog, allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter)
        self.description = inspect.cleandoc(description or "")

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see `{self.prog} --help`)")


def whole(text: str) -> int:
    if not re.fullmatch(r"\d[\d_]{0,17}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 0 or more")
    return int(text)


def number(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of 0 or more")
    return float(text)


def add_flags(parser: Parser, settings: type[Recipe]) -> None:
    """A flag that is not given is absent from the result, so that a preset can fill it in."""
    source = "".join(inspect.getsource(cls) for cls in settings.__mro__[-2::-1])
    lines = re.findall(r"^    (?:(\w+): [^#\n]*(?:# type: \S+ +)?)?# (.*)$", source, re.MULTILINE)
    kinds, comments, names = get_type_hints(settings), dict(lines), settings.names()
    for name, comment in lines:
        if not name:  # a comment on a line of its own is a heading
            group = parser.add_argument_group(comment)
        elif name in names:
            names.remove(name)
            options: dict[str, Any]
            if (kind := kinds[name]) is bool:
                options = {"action": argparse.BooleanOptionalAction}
            elif get_origin(kind) is Literal:
                options = {"choices": get_args(kind)}
            else:
                options = dict(type={str: str, int: whole, float: number}[kind], metavar="TEXT" if kind is str else "N")
            group.add_argument(flag(name), default=argparse.SUPPRESS, help=comments[name].replace("%", "%%"), **options)
    assert not names, f"the setting {names[0]} needs a comment at the end of its line, which is its help"


class Commands:
    """`script --flags` trains, and `script COMMAND RUN ...` uses a trained run."""

    def __init__(self, script: str, settings: type[Recipe]) -> None:
        self.script, self.settings = script, settings
        self.parsers: dict[str, Parser] = {}
        self.add("eval", "Score a run on its own test scenes, or on others.")
        segment = self.add("segment", "Find the objects in images: an overlay, ids and slots.", True, False)
        segment.add_argument(
            "images", nargs="+", type=Path, metavar="IMAGE", help="These are files of any size, or folders."
        )

    def add(self, name: str, description: str | None, draws: bool = False, dataset: bool = True) -> Parser:
        """A command that prints scores or else `draws` pictures, and may read a `dataset`."""
        parser = self.parsers[name] = Parser(f"{self.script} {name}", description)
        add = parser.add_argument
        add("run", type=find, metavar="RUN", help="This is a run folder, or pretrained/NAME.")
        add("--best", action="store_true", help="Use the weights that did best on the validation scenes.")
        add("--slots", type=whole, metavar="N", help="A model that samples its slots can take another number.")
        add("--device", choices=["auto", "cpu", "cuda", "mps"], default="auto", help="By default a GPU is preferred.")
        if "vae" in self.settings.names():
            add("--vae", metavar="PATH", help="Read the VAE from this file, not from where the run did.")
        if dataset:
            add("--dataset", metavar="NAME", help="Read this dataset, not the run's own.")
            add("--data", metavar="PATH", help="Read the dataset from these files on disk.")
            add("--masks", metavar="TEXT", help="Own masks are in this folder, or have this text in their paths.")
            add("--source", choices=["official", "generated"], help="Read this source, not the run's own.")
            add("--split", metavar="NAME", help="Read train, val, test or all, not the split that scored the run.")
        if draws:
            add("--out", type=Path, metavar="DIR", help="Write here, not in the run folder.")
        else:
            add("--json", action="store_true", help="Print the result as JSON.")
        return parser

    def parse(self) -> tuple[str, argparse.Namespace]:
        """The command's name, which may be "train", and its arguments."""
        # Sharp masks and their gradients hold numbers below 1e-38, on which Intel's CPUs are slow. Those become 0.
        # The setting is for a process of our own, and comes before any work, as new threads inherit it.
        torch.set_flush_denormal(True)
        if (name := "".join(sys.argv[1:2])) in self.parsers:
            return name, self.parsers[name].parse_args(sys.argv[2:])
        lines = ["Train a model, or resume its run. Other commands, each with its own --help:\n"]
        lines += [f"{key + ' RUN':13}{str(p.description).splitlines()[0]}" for key, p in self.parsers.items()]
        parser = Parser(self.script, "\n".join(lines))
        add_flags(parser, self.settings)
        if "dataset" not in (args := parser.parse_args()):
            parser.error("--dataset is required")
        return "train", args


@contextmanager
def plain_errors() -> Iterator[None]:
    """What the user can put right ends in one sentence. A fault of ours keeps its traceback."""
    try:
        yield
    except UserError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        sys.exit(f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}")
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not re.search("out of memory|allocate memory|overflow", str(error)):
            raise
        sys.exit("error: this does not fit in memory; lower --size, --slots, --batch-size or the model's widths")
    except KeyboardInterrupt:
        sys.exit(130)
