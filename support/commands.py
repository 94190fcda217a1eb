"""What the scripts' commands share: their arguments, and opening a trained run."""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from support import UserError, checkpoints, cli
from support.machine import choose_device
from support.runs import MAY_CHANGE, Run

Command = Callable[[cli.Parser], None]  # adds its own arguments to the parser, parses, and runs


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

    def finished(self, run: Run) -> Trained:
        return Trained(run.config, run.model.eval(), run.step, run.fingerprint, self.changes(run.config))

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


def main(script: Script, train: Callable[[Any], None], commands: dict[str, Command]) -> None:
    """`script COMMAND RUN ...` uses a trained run, and `script --flags` trains one."""
    with cli.plain_errors():
        if (name := "".join(sys.argv[1:2])) in commands:
            del sys.argv[1]
            parser = cli.Parser(f"{script.name} {name}", commands[name].__doc__)
            parser.add_argument("run", type=Path, metavar="RUN", help="a run folder")
            parser.add_argument("--best", action="store_true", help="use the weights of the best validation FG-ARI")
            parser.add_argument("--slots", type=cli.whole, metavar="N", help="for models that sample their slots")
            cli.add_flags(parser, script.settings, only=("device", "vae"))
            commands[name](parser)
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


def pick_scenes(scenes: Any, numbers: list[int]) -> Tensor:
    if max(numbers) >= len(scenes):
        raise UserError(f"there is no scene {max(numbers)}: the split has {len(scenes):,}, counted from 0")
    return scenes.images[numbers]
