"""What the scripts' commands share: their arguments, and opening a trained run."""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from support import UserError, checkpoints, cli, reports, segment, shipped
from support.machine import choose_device
from support.runs import MAY_CHANGE, Run


class Trained(NamedTuple):
    config: Any
    model: Any
    step: int
    fingerprint: str  # of the training images
    changes: list[str]  # how it departs from its preset


class Script(NamedTuple):
    """What the shared commands need to know of a training script."""

    name: str
    settings: type
    configure: Callable[[dict[str, Any]], Any]
    build: Callable[[Any], nn.Module]
    scenes: Callable[[Any, argparse.Namespace], Any]  # (config, arguments) -> the scenes to work on
    read: Callable[[Any, Any, Tensor], Any]  # (config, model, pixels) -> masks and slots
    score: Callable[[Trained, Any], dict[str, Any]]  # (run, scenes) -> results

    def changes(self, config: Any) -> list[str]:
        """The flags that turn the preset into this recipe."""
        given = {name: getattr(config, name) for name in ("dataset", "model", "preset", "source")}
        if config.dataset == "folder":  # the preset's slot count would need the files, which may be gone
            given["slots"] = config.slots
        preset = vars(self.configure(given | {"steps": config.steps})) | {"steps": self.configure(given).steps}
        if config.dataset == "folder":
            preset["slots"] = None
        flags = [
            cli.written(name, value)
            for name, value in vars(config).items()
            if value != preset[name] and name not in {*MAY_CHANGE, "seed", "split"}
        ]
        return [*flags, f"--init {Path(config.init).name}"] if config.init else flags

    def finish(self, run: Run, scenes: Any) -> None:
        """Score the run that has just ended."""
        if run.writes:
            trained = Trained(run.config, run.model.eval(), run.step, run.fingerprint, self.changes(run.config))
            reports.finish(run.folder, self.score(trained, scenes))

    def open(self, args: argparse.Namespace) -> Trained:
        """The run's model on the device, in float32, so that every machine gets the same masks."""
        config = checkpoints.read_config(args.run, self.settings)
        changes, model = self.changes(config), self.build(config)
        state = checkpoints.load_weights(model, args.run / ("best.pt" if args.best else "checkpoint.pt"))
        if args.best:
            changes.append("(best on validation)")
        elif state["step"] < config.steps:
            changes.append(f"(at step {state['step']:,})")
        if args.slots not in (None, config.slots):
            if config.model in ("isa", "disa"):
                raise UserError(f"{config.model} learns each of its {config.slots} slots, so --slots cannot change")
            config.slots = args.slots
            cli.require_positive(config, "slots")
            changes.append(f"(scored with {args.slots} slots)")
        if "vae" in args:
            config.vae = args.vae
        model.to(choose_device(getattr(args, "device", "auto")))
        return Trained(config, model.eval(), state["step"], state["fingerprint"], changes)


Command = Callable[[Script, cli.Parser], None]  # adds its own arguments to the parser, parses, and runs


def evaluate(script: Script, parser: cli.Parser) -> None:
    """Score a run on its own test scenes, or on others."""
    add_data_flags(parser)
    args = parser.parse_args()
    run = script.open(args)
    reports.publish(args, script.score(run, script.scenes(run.config, args)))


def segment_files(script: Script, parser: cli.Parser) -> None:
    """Find the objects in image files: an overlay, an id mask and the slots for each."""
    parser.add_argument("images", nargs="+", type=Path, metavar="IMAGE", help="image files, of any size")
    parser.add_argument("--out", type=Path, metavar="DIR", help="by default RUN/segments")
    args = parser.parse_args()
    run = script.open(args)
    read = partial(script.read, run.config, run.model)
    segment.segment(args.images, args.out or shipped.outputs(args.run) / "segments", read, run.config.size)


def main(script: Script, train: Callable[[Any], None], **own: Command) -> None:
    """`script COMMAND RUN ...` uses a trained run, and `script --flags` trains one."""
    commands = {"eval": evaluate, **own, "segment": segment_files}
    with cli.plain_errors():
        if (name := "".join(sys.argv[1:2])) in commands:
            del sys.argv[1]
            parser = cli.Parser(f"{script.name} {name}", commands[name].__doc__)
            parser.add_argument("run", type=shipped.find, metavar="RUN", help="a run folder, or pretrained/NAME")
            parser.add_argument("--best", action="store_true", help="use the weights of the best validation FG-ARI")
            parser.add_argument("--slots", type=cli.whole, metavar="N", help="for models that sample their slots")
            cli.add_flags(parser, script.settings, only=("device", "vae"))
            commands[name](script, parser)
            return
        lines = ["Train a model, or resume its run. Other commands, each with its own --help:\n"]
        lines += [f"{key + ' RUN':13}{(command.__doc__ or '').splitlines()[0]}" for key, command in commands.items()]
        parser = cli.Parser(script.name, "\n".join(lines))
        cli.add_flags(parser, script.settings)
        given = vars(parser.parse_args())
        if "dataset" not in given:
            parser.error("--dataset is required")
        train(script.configure(given))


def add_data_flags(parser: cli.Parser, draws: bool = False) -> None:
    """For a command that reads a dataset, and then prints scores or `draws` pictures."""
    parser.add_argument("--dataset", metavar="NAME", help="by default the run's own")
    parser.add_argument("--data", metavar="PATH", help="files already on disk")
    parser.add_argument("--source", choices=["official", "generated"], help="by default the run's own")
    parser.add_argument("--split", metavar="NAME", help="train, val, test or all; by default the run's scored one")
    if draws:
        parser.add_argument("--out", type=Path, metavar="DIR", help="by default the run folder")
    else:
        parser.add_argument("--json", action="store_true", help="print the result as JSON")


def picture_folder(args: argparse.Namespace) -> Path:
    return args.out or shipped.outputs(args.run)


def pick_scenes(scenes: Any, numbers: list[int]) -> Tensor:
    if max(numbers) >= len(scenes):
        raise UserError(f"there is no scene {max(numbers)}: the split has {len(scenes):,}, counted from 0")
    return scenes.images[numbers]
