"""Results: printing them, saving them in a run folder, and reading them back."""

import argparse
import json
import statistics
from pathlib import Path
from typing import Any

from support import UserError, note
from support.datasets.cache import short_hash
from support.files import write_json
from support.training.checkpoints import outputs, read_json

LABELS = {"fg_ari": "FG-ARI", "ari": "ARI", "miou": "mIoU", "mbo": "mBO", "mse": "MSE"}
SCENES = ("dataset", "source", "split", "images", "size", "fingerprint", "mask", "trained_on")  # equal within a table


def scenes_of(results: dict[str, Any]) -> str:
    text = "{dataset} ({source}), {split} split, {images:,} images, {mask} masks".format(**results)
    return text + (", not held out: it was trained on them" if results["seen_in_training"] else "")


def show(results: dict[str, Any]) -> None:
    print(f"{results['model']} at step {results['step']:,} on {scenes_of(results)}")
    if "probes" in results:
        for name, scores in results["probes"].items():
            print(f"{name:34}" + "   ".join(f"{key} {value:.4g}" for key, value in scores.items()))
        return
    scores = [f"{LABELS[name]} {results[name]:.2f}" for name in LABELS if name != "mse" and results[name] is not None]
    print(*scores or ["no masks to score"], f"MSE {results['mse']:.2e}" if "mse" in results else "", sep="   ")
    if results["collapsed"]:
        note("the slots have collapsed: the masks are even or ignore the image (see docs/troubleshooting.md)")


def picture_file(args: argparse.Namespace, name: str) -> Path:
    """Says where a command's picture goes."""
    print(path := (args.out or outputs(args.run)) / name)
    return path


def publish(args: argparse.Namespace, results: dict[str, Any]) -> None:
    """The end of `eval` and `probe`. The file's name says what was scored, so no result replaces a different one."""
    parts = [
        "probe" if "probes" in results else "eval",
        *(results[name] for name in ("dataset", "source", "split")),
        args.data and short_hash(results["fingerprint"]),
        args.slots and f"{args.slots}slots",
        args.best and "best",
    ]
    path = outputs(args.run) / "evaluations" / ("-".join(filter(None, parts)) + ".json")
    try:
        write_json(path, results)
    except OSError as error:  # someone else's run can still be scored
        note(f"the result was not saved in {path.parent}: {error.strerror}")
    if args.json:
        print(json.dumps(results, indent=2))
    else:
        show(results)


def saved_results(folders: list[Path]) -> list[dict[str, Any]]:
    """Each run's results and evaluations, without the copies that would count one seed twice."""
    found, names = {}, (*SCENES, "model", "preset", "changes", "seed")
    for folder in folders:
        if folder.is_file():  # `runs/*` also names the previews
            continue
        if not folder.exists():
            raise UserError(f"{folder} does not exist")
        files = [*sorted(outputs(folder).glob("evaluations/eval-*.json")), *folder.glob("results.json")]
        if not files:
            note(f"{folder} has no results yet, and is left out")
        for file in files:
            result = read_json(file)
            if missing := {*names, "fg_ari"} - result.keys():
                raise UserError(f"{file} is not a result of this project: it lacks {min(missing)!r}")
            found[repr([result[name] for name in names])] = result
    if not found:
        raise UserError("none of these runs has results; finish one, or score it with `eval`")
    return list(found.values())


def cell(runs: list[dict[str, Any]], column: str) -> str:
    """Mean ± deviation (every seed), so that a failed seed cannot hide."""
    values = [run[column] * (1e4 if column == "mse" else 1) for run in runs if run[column] is not None]
    each = ", ".join(f"{value:.2f}" for value in values)
    return f"{statistics.mean(values):.2f} ± {statistics.stdev(values):.2f} ({each})" if len(values) > 1 else each


def markdown(runs: list[dict[str, Any]], columns: tuple[str, ...], published: dict[str, str]) -> str:
    """A row for each recipe, among results on the same scenes; then the `published` figures of each model."""
    recipes: dict[str, list[dict[str, Any]]] = {}
    for run in sorted(runs, key=lambda run: run["seed"]):
        recipes.setdefault(" ".join([f"{run['model']}, {run['preset']}", *run["changes"]]), []).append(run)
    rows = [["Model", "Seeds", *((LABELS | {"mse": "MSE x 10^4"})[name] for name in columns)], ["---"] * 5]
    for name, seeds in sorted(recipes.items()):
        rows.append([name, ", ".join(str(run["seed"]) for run in seeds), *(cell(seeds, column) for column in columns)])
    for model, figures in published.items():
        rows.append([f"*{model}, as published: official data, the paper's recipe*", "", *figures.split(", ")])
    title = f"### {scenes_of(runs[0])}; trained on {runs[0]['trained_on']}"
    return "\n".join([title, "", *("| " + " | ".join(row) + " |" for row in rows)])
