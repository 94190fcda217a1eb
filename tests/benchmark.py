"""Time what users call. Run it on a quiet machine; it prints Markdown tables.

    python tests/benchmark.py                      commands, steps and conversion
    python tests/benchmark.py steps --compile on   one part; other flags go to the training scripts
    python tests/benchmark.py paper --batch-size 4    a step of each `paper` preset
    python tests/benchmark.py gpu                  checks and times each model on this machine's GPU

Every measurement is a new process, and nothing is downloaded. Files are built here, in the official formats and sizes.
"""

import argparse
import gzip
import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import Image

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import fake_datasets
from helpers import ROOT, write_tetrominoes


def timed(root, *words, **variables):
    """The seconds, the peak megabytes and the output of `python WORDS`, run in the folder `root`."""
    env = os.environ | {"PYTHONPATH": str(ROOT), "XDG_CACHE_HOME": str(root / "cache")} | variables
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        process = subprocess.Popen([sys.executable, *map(str, words)], cwd=root, env=env, stdout=out, stderr=errors)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        out.seek(0), errors.seek(0)
        if status:
            sys.exit(errors.read())
        return seconds, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3), out.read()


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def heading(*titles):
    print()
    row(*titles)
    row(*["---"] * len(titles))


def photo(width, height, kind):
    """Blurred noise compresses about as badly as a textured render."""
    noise = np.random.default_rng(0).integers(256, size=(height // 4, width // 4, 3), dtype=np.uint8)
    file = io.BytesIO()
    Image.fromarray(noise).resize((width, height)).save(file, kind)
    return file.getvalue()


def tetrominoes(root, count):
    (root / "file").write_bytes(write_tetrominoes(root / "some", 100).read_bytes() * (count // 100))
    return root / "file"


def clevr6(root, count):
    two = gzip.compress(fake_datasets.deepmind(root / "some", "clevr6").read_bytes(), 6)
    (root / "file").write_bytes(two * (count // 2))
    return root / "file"


def clevrtex(root, count):
    files = {file.name[20:]: file.read_bytes() for file in fake_datasets.clevrtex(root / "some", [0]).rglob("*.*")}
    files[".png"] = photo(320, 240, "PNG")
    with tarfile.open(root / "file.tar.gz", "w:gz", compresslevel=0) as tar:
        for number in range(count):
            for suffix, content in files.items():
                entry = tarfile.TarInfo(f"CLEVRTEX_full_{number:06d}{suffix}")
                entry.size = len(content)
                tar.addfile(entry, io.BytesIO(content))
    return root / "file.tar.gz"


def folder(root, count):
    content = photo(1280, 720, "JPEG")
    (root / "photos").mkdir()
    for number in range(count):
        (root / f"photos/{number}.jpg").write_bytes(content)
    return root / "photos"


def conversion(root, _):
    heading("Dataset", "Scenes", "Seconds", "Peak memory, MB")
    code = "import sys, time, data; t = time.time(); data.load(sys.argv[1], 'all', sys.argv[2]); print(time.time() - t)"
    for build, small in (tetrominoes, 6000), (clevr6, 60), (clevrtex, 400), (folder, 200):
        for count in small, 10 * small:
            with tempfile.TemporaryDirectory(dir=root) as here:
                _, peak, seconds = timed(Path(here), "-c", code, build.__name__, build(Path(here), count))
            row(f"`{build.__name__}`", f"{count:,}", f"{float(seconds):.1f}", f"{peak:.0f}")


def commands(root, _):
    """Each starts from an empty cache, or from what the rows above it left there."""
    write_tetrominoes(root / "200.tfrecords", 200)
    (root / "small.png").write_bytes(photo(64, 64, "PNG"))
    (root / "large.jpg").write_bytes(photo(4000, 3000, "JPEG"))
    disa, l2c = "pretrained/disa-tetrominoes", "pretrained/l2c-textured"
    heading("Command", "Input", "Seconds", "Peak memory, MB")
    for script, command, rest, what in [
        (None, "import torch", [], ""),
        ("disa", "edit", [disa], "4 scenes"),
        ("disa", "edit", [disa, "--scenes", *range(40)], "40 scenes"),
        ("l2c", "compose", [l2c], "2 scenes"),
        ("l2c", "judge", [l2c], "2 scenes"),
        ("disa", "segment", [disa, "small.png"], "64 x 64"),
        ("l2c", "segment", [l2c, "small.png"], "64 x 64"),
        ("disa", "segment", [disa, "large.jpg"], "4000 x 3000"),
        ("disa", "segment", [disa, folder(root, 100)], "100 photos of 1280 x 720"),
        ("disa", "eval", [disa, "--data", "200.tfrecords", "--split", "all"], "200 scenes"),
        ("disa", "eval", [disa], "2,000 scenes"),
        ("l2c", "eval", [l2c, "--dataset", "tetrominoes", "--data", "200.tfrecords", "--split", "all"], "200 scenes"),
        ("l2c", "eval", [l2c], "2,000 scenes"),
        ("data", "--dataset", ["tetrominoes"], "63,000 generated scenes"),
        ("disa", "probe", [disa], "5,000 + 2,000 scenes"),
        ("l2c", "probe", [l2c], "2,000 scenes"),
        ("metrics", disa, [l2c], "2 runs"),
    ]:
        seconds, peak, _ = timed(root, *(["-m", script, command, *rest] if script else ["-c", command]))
        name = f"{script} {command}".removesuffix(f" {disa}") if script else command
        row(f"`{name}`", what, f"{seconds:.1f}", f"{peak:.0f}")


def step_of(root, count, script, *flags, **variables):
    words = ROOT / "tests/stopwatch.py", count, script, "--out", tempfile.mkdtemp(dir=root), *flags
    _, peak, out = timed(root, *words, **variables)
    return argparse.Namespace(peak=peak, **json.loads(out))


def steps(root, flags):
    heading("`quick` preset", "Batch", "Start, s", "First step, s", "Later steps, ms", "Peak memory, MB")
    for script, model in [
        *(("disa", m) for m in ("sa", "isa", "disa")),
        ("l2c", "lsd"),
        ("l2c", "l2c"),
        ("extras.slate", "slate"),
    ]:
        for batch in 16, 128:
            dataset = "tetrominoes" if script == "disa" else "textured"
            s = step_of(
                root,
                8,
                script,
                "--preset",
                "quick",
                "--dataset",
                dataset,
                "--model",
                model,
                "--batch-size",
                batch,
                *flags,
            )
            row(model, s.batch, f"{s.start:.1f}", f"{s.first:.2f}", f"{1000 * s.later:.0f}", f"{s.peak:.0f}")


def paper(root, flags):
    """Work, activations and hours are scaled from the batch that was run to the paper's 64."""
    heading(
        "Dataset",
        "Model",
        "Steps",
        "TFLOP a step",
        "Weights, GB",
        "Activations, GB",
        "First step, s",
        "Later steps, s",
        "Hours",
    )
    presets = [
        ("disa", d, m) for d in ("tetrominoes", "multi-dsprites", "clevr6", "clevrtex") for m in ("sa", "isa", "disa")
    ]
    presets += [("l2c", "clevrtex", "lsd"), ("l2c", "clevrtex", "l2c"), ("extras.slate", "clevrtex", "slate")]
    for script, dataset, model in presets:
        s = step_of(root, 3, script, "--preset", "paper", "--dataset", dataset, "--model", model, *flags)
        scale = 64 / s.batch
        sizes = (f"{number:.3g}" for number in (s.flops * scale / 1e12, s.weights / 1e9, s.activations * scale / 1e9))
        row(
            dataset,
            model,
            f"{s.steps:,}",
            *sizes,
            f"{s.first:.2f}",
            f"{s.later:.3f}",
            f"{s.later * scale * s.steps / 3600:,.0f}",
        )


def gap(ours, reference):
    """The largest relative difference between two loss curves, each smoothed over 4 steps."""
    a, b = np.array([(loss, reference.losses[step]) for step, loss in ours.losses.items()]).T
    return np.abs(np.convolve(a, np.ones(4), "valid") / np.convolve(b, np.ones(4), "valid") - 1).max()


def gpu(root, flags):
    """Each `paper` model trains as a user's would, is killed, and resumes. Its reference is in fp32, uncompiled."""
    if not torch.cuda.is_available():
        return print("PyTorch finds no CUDA GPU here, so there is nothing to check.")
    card, began = torch.cuda.get_device_properties(0), time.perf_counter()
    print(f"{card.name}, PyTorch {torch.__version__}. Most of the wait is compiling.", flush=True)
    models = {name: ("l2c", "--dataset", "clevrtex") for name in ("l2c", "lsd")}
    models["slate"] = "extras.slate", "--dataset", "clevrtex"
    models |= {name: ("disa", "--dataset", "tetrominoes", "--warmup", 10) for name in ("disa", "isa", "sa")}

    def run(name, count, *more, **variables):
        variables["TORCHINDUCTOR_CACHE_DIR"] = str(root / "compiled")  # it starts empty, as a user's does
        out = root / f"{name}{len(more)}"
        s = step_of(root, count, *models[name], "--model", name, "--out", out, *flags, *more, **variables)
        print(f"{name}: {s.precision}, first step {s.first:.0f} s, then {1000 * s.later:.1f} ms", file=sys.stderr)
        return s

    def for_all(count, *more, **variables):
        """Compiling leaves the GPU idle, so as many models run at once as fit. They take turns to be timed."""
        with ThreadPoolExecutor(max(1, card.total_memory // 35_000_000_000)) as large, ThreadPoolExecutor(3) as small:
            pools = {name: small if script == "disa" else large for name, (script, *_) in models.items()}
            jobs = [pool.submit(run, name, count, *more, **variables) for name, pool in pools.items()]
        return [job.result() for job in jobs]

    first = for_all("48:36", STOPWATCH_LOCK=os.environ.get("STOPWATCH_LOCK", str(root / "lock")))
    resumed, exact = for_all(48), for_all(48, "--precision", "fp32", "--compile", "off")

    heading("Model", "Precision", "Pieces", "First step, s", "Later steps, ms", "Peak GB", "From fp32", "Resumed")
    faults = []
    for name, s, again, reference in zip(models, first, resumed, exact, strict=True):
        drift, jump = gap(s, reference), gap(again, s)
        times = f"{s.first:.0f}", f"{1000 * s.later:.1f}"
        row(name, s.precision, s.pieces, *times, f"{s.gpu_memory / 1e9:.1f}", f"{drift:.1%}", f"{jump:.1%}")
        checks = {
            "its loss leaves the fp32 curve": drift < 0.1,
            "its loss does not fall": s.losses["48"] < s.losses["1"],
            "it does not resume where it was": jump < 0.02 and min(map(int, again.losses)) == 37,
            f"the host waited for the GPU {s.waits} times": not s.waits,
            f"it has {s.graphs} graphs, {s.skips} without CUDA graphs": s.graphs <= 1 and not s.skips,
        }
        faults += [f"{name}: {fault}" for fault, fine in checks.items() if not fine]
    print(f"\nThis took {time.perf_counter() - began:.0f} s.", "" if faults else "All checks passed.")
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (commands, steps, conversion, paper, gpu)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", nargs="?", choices=parts)
    args, flags = parser.parse_known_args()
    for name in [args.part] if args.part else ["commands", "steps", "conversion"]:
        with tempfile.TemporaryDirectory() as root:
            parts[name](Path(root), flags)
