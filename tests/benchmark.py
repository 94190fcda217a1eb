"""Time and peak memory of converting datasets, at one size and at ten times it: python tests/benchmark.py

The files are built here, in the official formats and at the official image sizes.
"""

import gzip
import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import fake_datasets  # noqa: E402
from helpers import ROOT, write_tetrominoes  # noqa: E402

CONVERT = """
import json, resource, sys, time, data
start = time.perf_counter()
count = len(data.load(sys.argv[1], "all", sys.argv[2]))
print(json.dumps([count, time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss]))
"""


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


if __name__ == "__main__":
    print("| Dataset | Scenes | Seconds | Peak memory, MB |\n|---|---|---|---|")
    for build, small in (tetrominoes, 6000), (clevr6, 60), (clevrtex, 400), (folder, 200):
        for count in small, 10 * small:
            with tempfile.TemporaryDirectory() as root:
                words = [sys.executable, "-c", CONVERT, build.__name__, build(Path(root), count)]
                out = subprocess.check_output(words, cwd=ROOT, env=os.environ | {"XDG_CACHE_HOME": root})
            scenes, seconds, peak = json.loads(out)
            megabytes = peak / (1e6 if sys.platform == "darwin" else 1e3)
            print(f"| `{build.__name__}` | {scenes:,} | {seconds:.1f} | {megabytes:.0f} |", flush=True)
