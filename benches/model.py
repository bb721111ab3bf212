#!/usr/bin/env python3
"""Loads a real model from the local disk and from tierfs, in each way that programs do.

Run it as root, so that it can drop the page cache, with a Python that has torch and transformers. Needs tierfs, minio
and s5cmd on PATH. It downloads the model from the Hugging Face Hub.
"""

from __future__ import annotations

import argparse
import contextlib
import gc
import os
import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from race import MOUNTS, drop_page_cache, mounted, s5cmd
from slow_store import slow_store

Weights = dict[str, Any]
Loader = Callable[[str], Weights]


def from_pretrained(folder: str) -> Weights:
    return dict(transformers.AutoModel.from_pretrained(folder).state_dict())


# Each with the folder that it reads.
LOADERS: dict[str, tuple[str, Loader]] = {
    "transformers, one safetensors file": ("whole", from_pretrained),
    "transformers, shards of 100 MB": ("shards", from_pretrained),
    "`torch.load`": ("pickled", lambda folder: torch.load(f"{folder}/model.pt")),
    "`torch.load(mmap=True)`": ("pickled", lambda folder: torch.load(f"{folder}/model.pt", mmap=True)),
}


def save(name: str) -> Weights:
    model = transformers.AutoModel.from_pretrained(name)
    model.save_pretrained("disk/whole")
    model.save_pretrained("disk/shards", max_shard_size="100MB")
    os.mkdir("disk/pickled")
    torch.save(model.state_dict(), "disk/pickled/model.pt")
    return {key: tensor.clone() for key, tensor in model.state_dict().items()}


def load_seconds(loader: Loader, folder: str, expected: Weights) -> float:
    """A loader may only map the file, so this includes reading each weight once, as a copy to a GPU would."""
    gc.collect()
    drop_page_cache()
    started = time.monotonic()
    weights = loader(folder)
    assert all(torch.equal(weights[key], tensor) for key, tensor in expected.items())
    return time.monotonic() - started


def measure(url: str, folder: str, loader: Loader, expected: Weights) -> Iterator[tuple[str, float]]:
    yield "local disk", load_seconds(loader, f"disk/{folder}", expected)
    with mounted(MOUNTS["tierfs"].replace("URL", url)):
        cold = load_seconds(loader, f"mnt/{folder}", expected)
        yield "tierfs, cached", load_seconds(loader, f"mnt/{folder}", expected)
        yield "tierfs, cold", cold
    download = s5cmd(url, f"cp -c 16 -p 16 s3://bench/{folder}/* copy/")
    started = time.monotonic()
    assert all(torch.equal(tensor, expected[key]) for key, tensor in loader("copy").items())
    yield "s5cmd, then a load", download + time.monotonic() - started
    shutil.rmtree("copy")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    figures: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with tempfile.TemporaryDirectory() as work, contextlib.chdir(work), slow_store(Path(work) / "minio") as url:
        os.mkdir("mnt")
        expected = save(options.model)
        s5cmd(url, "mb s3://bench")
        s5cmd(url, "cp disk/ s3://bench/")
        for row, (folder, loader) in [*LOADERS.items()] * options.rounds:
            for column, seconds in measure(url, folder, loader, expected):
                figures[row][column].append(seconds)
    columns = next(iter(figures.values()))
    print(f"| seconds, median of {options.rounds} | {' | '.join(columns)} |\n|---|{'---:|' * len(columns)}")
    for row, by_column in figures.items():
        print(f"| {row} | {' | '.join(f'{statistics.median(it):.2f}' for it in by_column.values())} |")


if __name__ == "__main__":
    main()
