"""What the scripts' commands share: their arguments, opening a trained run, and reporting scores."""

import argparse
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from support import UserError, cli, runs
from support.cache import short_hash
from support.files import write_json
from support.machine import MachineSettings, choose_device

Command = Callable[[cli.Parser], None]  # adds its own arguments to the parser, parses, and runs


class Trained(NamedTuple):
    folder: Path
    config: Any
    model: Any
    step: int


def main(script: str, settings: type, train: Callable[[dict[str, Any]], None], commands: dict[str, Command]) -> None:
    """`script COMMAND RUN ...` uses a trained run, and `script --flags` trains one."""
    with cli.plain_errors():
        if (name := "".join(sys.argv[1:2])) in commands:
            del sys.argv[1]
            parser = cli.Parser(f"{script} {name}", commands[name].__doc__)
            parser.add_argument("run", type=Path, metavar="RUN", help="a run folder")
            parser.add_argument("--best", action="store_true", help="use the weights with the best validation FG-ARI, not the last")
            parser.add_argument("--slots", type=cli.amount(int), metavar="N", help="another number of slots, for models that sample them")
            cli.add_flags(parser, MachineSettings, only=("device",))
            commands[name](parser)
        else:
            summary = "".join(f"\n{script} {key} RUN: {(command.__doc__ or '').splitlines()[0]}" for key, command in commands.items())
            parser = cli.Parser(script, f"Train a model, or resume its run. Other commands, each with its own --help:\n{summary}")
            cli.add_flags(parser, settings)
            given = vars(parser.parse_args())
            if "dataset" not in given:
                parser.error("--dataset is required")
            train(given)


def add_data_flags(parser: cli.Parser) -> None:
    parser.add_argument("--dataset", metavar="NAME", help="by default the run's own")
    parser.add_argument("--data", metavar="PATH", help="files already on disk")
    parser.add_argument("--source", choices=["official", "generated"], help="by default the run's own")
    parser.add_argument("--split", metavar="NAME", help="train, val, test or all; by default the one that the run was scored on")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def open_run(args: argparse.Namespace, settings: type, build: Callable[[Any], nn.Module]) -> Trained:
    """The run's model on the device, in float32, so that every machine gets the same masks."""
    config = runs.read_config(args.run, settings)
    if args.slots is not None and args.slots != config.slots:
        if config.model in ("isa", "disa"):
            raise UserError(f"{config.model} learns each of its {config.slots} slots, so --slots cannot change after training")
        config.slots = args.slots
        cli.require_positive(config, "slots")
    if "vae" in args:
        config.vae = args.vae
    model = build(config)
    state = runs.load_weights(model, args.run / ("best.pt" if args.best else "checkpoint.pt"))
    return Trained(args.run, config, model.to(choose_device(getattr(args, "device", "auto"))).eval(), state["step"])


def keep(args: argparse.Namespace, kind: str, results: dict[str, Any]) -> None:
    """Save under a name that says what was scored, so that no result replaces a different one."""
    parts = [kind, results["dataset"], results["source"], results["split"], args.data and short_hash(Path(args.data).resolve()),
             args.slots and f"{args.slots}slots", args.best and "best"]
    path = args.run / "evaluations" / ("-".join(filter(None, parts)) + ".json")
    try:
        write_json(path, results)
    except OSError as error:  # someone else's run can still be scored
        cli.note(f"the result was not saved in {path.parent}: {error.strerror}")


def show(results: dict[str, Any], as_json: bool = False) -> None:
    if as_json:
        print(json.dumps(results, indent=2))
    else:
        seen = results["trained_on"] == "{dataset} ({source}), {split}".format(**results)
        print("{model} at step {step:,} on {dataset} ({source}), {split} split, {images:,} images, {mask} masks".format(**results)
              + ", not held out: it was trained on this split" * seen)
        names = {"fg_ari": "FG-ARI", "ari": "ARI", "miou": "mIoU", "mbo": "mBO"}
        scores = [f"{label} {results[name]:.2f}" for name, label in names.items() if results[name] is not None] or ["no masks to score"]
        print("   ".join(scores + [f"MSE {results['mse']:.2e}"] if "mse" in results else scores))
    if results["collapsed"]:
        cli.note("the slots have collapsed: the masks are even or ignore the image (see docs/troubleshooting.md)")


def finish(run: runs.Run, results: dict[str, Any]) -> None:
    write_json(run.folder / "results.json", results)
    show(results)
    cli.note(f"pictures, curves and results are in {run.folder}")
