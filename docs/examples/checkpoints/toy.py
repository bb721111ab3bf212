"""What the recipes have in common and a real job has its own of: arguments, a model, a step and a log."""

from __future__ import annotations

import argparse
import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy

KEEP = 2
WIDTH = 128


def parser(description: str | None) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    arguments.add_argument("run", type=Path, help="a folder in a mount, for the checkpoints")
    arguments.add_argument("--steps", type=int, default=4, help="train until this step, and save after each")
    return arguments


def model() -> Any:
    from torch import nn

    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH))


def loss(network: Any) -> Any:
    import torch

    return (network(torch.randn(4, WIDTH)) - 1).square().mean()


def train_step(network: Any, optimizer: Any) -> None:
    loss(network).backward()
    optimizer.step()
    optimizer.zero_grad()


def arrays(state: Any) -> Iterator[Any]:
    if isinstance(state, Mapping):
        for key in sorted(state, key=str):
            yield from arrays(state[key])
    elif isinstance(state, list | tuple):
        for part in state:
            yield from arrays(part)
    elif hasattr(state, "shape"):
        yield numpy.asarray(state.detach() if hasattr(state, "detach") else state)


def report(event: str, step: int, *state: Any) -> None:
    """Prints a digest of every array in the state. A job that resumes prints the one that it printed on saving."""
    digest = hashlib.sha256()
    for array in arrays(state):
        digest.update(array.tobytes())
    print(json.dumps({"event": event, "step": step, "digest": digest.hexdigest()[:16]}), flush=True)
