"""Results: printing them, saving them in a run folder, and reading them back."""

import argparse
import json
import re
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

from support import UserError, note
from support.datasets.cache import short_hash
from support.files import write_json
from support.training.checkpoints import outputs, read_json
from support.training.settings import MAY_CHANGE

LABELS = {"fg_ari": "FG-ARI", "ari": "ARI", "miou": "mIoU", "mbo": "mBO", "mse": "MSE"}
SCENES = ("dataset", "source", "split", "images", "size", "fingerprint", "mask", "trained_on")  # equal within a table


def scenes_of(results: dict[str, Any]) -> str:
    text = "{dataset} ({source}), {split} split, {images:,} images, {mask} masks".format(**results)
    if results["seen_in_training"] is None:
        return text + ", perhaps not held out: cannot tell which images it was trained on"
    seen = results.get("seen_images", results["images"])
    return text + f", not held out: it was trained on {seen:,} of them" * results["seen_in_training"]


def show(results: dict[str, Any], as_json: bool = False) -> None:
    if as_json:
        return print(json.dumps(results, indent=2))
    print(f"{results['model']} at step {results['step']:,} on {scenes_of(results)}")
    if "probes" in results:
        for name, scores in results["probes"].items():
            print(f"{name:48}" + "   ".join(f"{key} {value:.4g}" for key, value in scores.items()))
        return
    scores = [f"{LABELS[name]} {results[name]:.2f}" for name in LABELS if name != "mse" and results[name] is not None]
    print(*scores or ["no masks to score"], f"MSE {results['mse']:.2e}" if "mse" in results else "", sep="   ")
    labelled, empty = results["labelled_images"], results["empty_images"]
    if labelled and (empty or labelled < results["images"]):
        without = f"; FG-ARI leaves out {empty:,} with no object" * bool(empty)
        print(f"the scores cover the {labelled:,} of {results['images']:,} images that have masks{without}")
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
        args.masks and short_hash(args.masks),
        args.slots and f"{args.slots}slots",
        args.best and "best",
    ]
    path = outputs(args.run) / "evaluations" / ("-".join(filter(None, parts)) + ".json")
    try:
        write_json(path, results)
    except OSError as error:  # someone else's run can still be scored
        note(f"the result was not saved in {path.parent}: {error.strerror}")
    show(results, args.json)


def saved_results(folder: Path) -> list[dict[str, Any]]:
    """A run's newest result on each set of images, each with its `folder` and the `recipe` that was saved there."""
    if not folder.exists():
        raise UserError(f"{folder} does not exist")
    found, names = {}, (*SCENES, "model", "preset", "changes", "seed")
    config = read_json(folder / "config.json") if (folder / "config.json").exists() else {}
    files = [*folder.glob("results.json"), *sorted(outputs(folder).glob("evaluations/eval-*.json"))]
    for file in sorted(files, key=lambda file: file.stat().st_mtime_ns):
        result = read_json(file)
        if missing := {*names, "fg_ari", "seen_in_training"} - result.keys():
            raise UserError(f"{file} is not a result of this project: it lacks {min(missing)!r}")
        # An older result names what it was trained from only by the paths in its config.
        result.setdefault(
            "training_fingerprint", "generated" if config.get("source") == "generated" else config.get("data")
        )
        recipe = [item for item in sorted(config.items()) if item[0] not in {*MAY_CHANGE, "seed"}]
        recipe.append(("init", result.get("init_fingerprint") or config.get("init")))
        found[repr([result[name] for name in names])] = result | {"folder": str(folder), "recipe": recipe}
    if not found:
        note(f"{folder} has no results yet, and is left out")
    return list(found.values())


def grouped(
    results: list[dict[str, Any]], title: Callable[[dict[str, Any]], str], *names: str
) -> list[tuple[str, list[dict[str, Any]]]]:
    """Results that agree in their title and in these keys. Groups of one title are told apart by their folders."""
    groups: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for result in results:
        groups.setdefault((title(result), repr([result.get(name) for name in names])), []).append(result)
    titles = [text for text, _ in groups]
    return [
        (
            as_text(text + f" (in {', '.join(dict.fromkeys(r['folder'] for r in group))})" * (titles.count(text) > 1)),
            group,
        )
        for (text, _), group in groups.items()
    ]


def as_text(text: str) -> str:
    """What a user has named must not be read as Markdown."""
    return re.sub(r"[\\|*`<\[]|(?<![^\W_])_", r"\\\g<0>", " ".join(text.split()))


def tables(folders: list[Path]) -> list[tuple[str, list[dict[str, Any]]]]:
    """A title and the results for each set of training images, test images and masks. A copied run counts once."""
    results = [result for folder in folders if not folder.is_file() for result in saved_results(folder)]
    results = list({repr(result | {"folder": ""}): result for result in results}.values())
    if not results:
        raise UserError("none of these runs has results; finish one, or score it with `eval`")
    # An older result has no fingerprint of its masks. Those of generated scenes are the same as ever.
    masks = {repr([r[name] for name in SCENES]): r["masks_fingerprint"] for r in results if "masks_fingerprint" in r}
    for result in results:
        if result["source"] == "generated":
            result.setdefault("masks_fingerprint", masks.get(repr([result[name] for name in SCENES])))
    same = *SCENES, "training_fingerprint", "masks_fingerprint"
    return grouped(results, lambda result: f"### {scenes_of(result)}; trained on {result['trained_on']}", *same)


def cell(runs: list[dict[str, Any]], column: str) -> str:
    """Mean ± deviation (every seed), so that a failed seed cannot hide."""
    values = [run[column] * (1e4 if column == "mse" else 1) for run in runs if run[column] is not None]
    each = ", ".join(f"{value:.2f}" for value in values)
    return f"{statistics.mean(values):.2f} ± {statistics.stdev(values):.2f} ({each})" if len(values) > 1 else each


def markdown(runs: list[dict[str, Any]], columns: tuple[str, ...], published: dict[str, str], split: str) -> str:
    """A row for each recipe, among results on the same scenes; then each model's figures, `published` for `split`."""
    runs = sorted(runs, key=lambda run: run["seed"])
    recipes = grouped(runs, lambda run: " ".join([f"{run['model']}, {run['preset']}", *run["changes"]]), "recipe")
    rows = [["Model", "Seeds", *((LABELS | {"mse": "MSE x 10^4"})[name] for name in columns)], ["---"] * 5]
    for name, seeds in sorted(recipes, key=lambda row: row[0]):
        rows.append([name, ", ".join(str(run["seed"]) for run in seeds), *(cell(seeds, column) for column in columns)])
    other = f", on another split ({split})" * (split != runs[0]["split"])
    for model, figures in published.items():
        rows.append([f"*{model}, as published: official data, the paper's recipe{other}*", "", *figures.split(", ")])
    return "\n".join("| " + " | ".join(row) + " |" for row in rows)
