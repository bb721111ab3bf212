"""Loads every marked checkpoint in a folder with its library, and prints a digest of each, or what went wrong.

Usage: load_marked.py FOLDER MARKER
"""

from __future__ import annotations

import json
import sys
from pathlib import Path

import torch
import toy
import with_distributed_checkpoint
import with_trainer
from torch.distributed.checkpoint import CheckpointException
from transformers import GPT2LMHeadModel, TrainerState


def load_distributed_checkpoint(folder: Path) -> None:
    model = toy.model()
    optimizer = torch.optim.Adam(model.parameters())
    step = with_distributed_checkpoint.load(folder, model, optimizer)
    toy.report(f"loaded {folder.name}", step, with_distributed_checkpoint.state_of(model, optimizer, step))


def load_trainer_checkpoint(folder: Path) -> None:
    # The Trainer itself passes over most of these in silence when they are missing.
    for name in ("config.json", "generation_config.json"):
        json.loads((folder / name).read_text())
    for name in ("scheduler.pt", "training_args.bin", "rng_state_0.pth", "rng_state_1.pth"):
        torch.load(folder / name, weights_only=False)
    step = TrainerState.load_from_json(folder / with_trainer.MARKER).global_step
    model = GPT2LMHeadModel.from_pretrained(folder)
    toy.report(f"loaded {folder.name}", step, model.state_dict(), torch.load(folder / "optimizer.pt"))


def main() -> None:
    run, marker = Path(sys.argv[1]), sys.argv[2]
    load = load_trainer_checkpoint if marker == with_trainer.MARKER else load_distributed_checkpoint
    for folder in sorted(path.parent for path in run.glob(f"*/{marker}")):
        try:
            load(folder)
        except (Exception, CheckpointException) as error:
            files = sorted(path.name for path in folder.iterdir())
            cause = str(error).strip().splitlines()[-1:]
            print(json.dumps({"event": f"loaded {folder.name}", "error": f"{type(error)} {cause}", "files": files}))


if __name__ == "__main__":
    main()
