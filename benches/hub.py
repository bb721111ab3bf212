#!/usr/bin/env python3
"""Loads a model from the Hugging Face Hub with nothing cached: through a mount, and after `snapshot_download`.

Run it with a Python that has torch and transformers. Needs tierfs on PATH. Each round downloads the model three times.
"""

from __future__ import annotations

import argparse
import contextlib
import gc
import json
import os
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

# What `AutoModel.from_pretrained` reads of a model that has safetensors.
NEEDED_FILES = ["config.json", "model*.safetensors", "model.safetensors.index.json"]
DEADLINE_SECONDS = 120


class Trial(NamedTuple):
    ready_seconds: float
    loaded_seconds: float
    downloaded_bytes: int
    sum_of_weights: float


class Folder(NamedTuple):
    path: str
    downloaded_bytes: Callable[[], int]


def tierfs(*arguments: str) -> str:
    return subprocess.run(
        ["tierfs", *arguments], check=True, stdout=subprocess.PIPE, timeout=DEADLINE_SECONDS
    ).stdout.decode()


@contextlib.contextmanager
def mounted(model: str) -> Iterator[Folder]:
    os.mkdir("mnt")
    tierfs("mount", f"hf://{model}", "mnt", "--cache-dir", "cache")
    try:
        yield Folder("mnt", lambda: int(json.loads(tierfs("status", "mnt", "--json"))["counters"]["downloaded_bytes"]))
    finally:
        tierfs("unmount", "mnt", "--force")


@contextlib.contextmanager
def downloaded(model: str, patterns: list[str] | None) -> Iterator[Folder]:
    import huggingface_hub

    path = huggingface_hub.snapshot_download(model, allow_patterns=patterns, cache_dir="cache")
    yield Folder(path, lambda: sum(file.stat().st_size for file in Path(path).rglob("*") if file.is_file()))


WAYS: dict[str, Callable[[str], contextlib.AbstractContextManager[Folder]]] = {
    "`tierfs mount`": mounted,
    "`snapshot_download`": lambda model: downloaded(model, None),
    "`snapshot_download` of the needed files": lambda model: downloaded(model, NEEDED_FILES),
}


def sum_of_weights(folder: str) -> float:
    """A loader may only map the file, so this reads each weight once, as a copy to a GPU would."""
    import transformers

    weights = transformers.AutoModel.from_pretrained(folder).state_dict()
    return sum(float(tensor.double().sum()) for tensor in weights.values())


def run_trial(way: str, model: str, model_type: str) -> Trial:
    """Runs in a new process, so that it finds no open connection and no cache of chunks."""
    with tempfile.TemporaryDirectory() as work, contextlib.chdir(work):
        os.environ.update(HF_XET_CACHE=f"{work}/xet", HF_HUB_DISABLE_PROGRESS_BARS="1")
        import transformers

        transformers.logging.set_verbosity_error()
        # Importing the model's code takes seconds, which are no part of any way.
        assert transformers.MODEL_MAPPING[transformers.CONFIG_MAPPING[model_type]]
        started = time.monotonic()
        with WAYS[way](model) as folder:
            ready = time.monotonic() - started
            total = sum_of_weights(folder.path)
            loaded = time.monotonic() - started
            # A mapping of the weights would keep the mount busy.
            gc.collect()
            return Trial(ready, loaded, folder.downloaded_bytes(), total)


def type_of(model: str) -> str:
    import transformers

    with tempfile.TemporaryDirectory() as cache:
        return str(transformers.AutoConfig.from_pretrained(model, cache_dir=cache).model_type)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    model_type = type_of(options.model)
    trials: dict[str, list[Trial]] = defaultdict(list)
    ways = list(WAYS)
    for _ in range(options.rounds):
        for way in ways:
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                trials[way].append(process.submit(run_trial, way, options.model, model_type).result())
        # The first of a round may warm a cache on the way to the Hub for the others.
        ways.append(ways.pop(0))
    assert len({trial.sum_of_weights for of_way in trials.values() for trial in of_way}) == 1, "the weights differ"

    print(f"| {options.model}, median of {options.rounds} | folder ready, s | model loaded, s | range, s | MB |")
    print("|---|---:|---:|---:|---:|")
    for way, of_way in trials.items():
        ready = statistics.median(trial.ready_seconds for trial in of_way)
        loaded = [trial.loaded_seconds for trial in of_way]
        megabytes = statistics.median(trial.downloaded_bytes for trial in of_way) / 1e6
        spread = f"{min(loaded):.2f} to {max(loaded):.2f}"
        print(f"| {way} | {ready:.2f} | {statistics.median(loaded):.2f} | {spread} | {megabytes:.0f} |")


if __name__ == "__main__":
    main()
