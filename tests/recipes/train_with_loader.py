"""Trains on the samples in its working folder, through DataLoader workers, and saves checkpoints there.

Its results depend only on the bytes that it reads, and every path is relative. It stops at the end of the first epoch
in which the file --stop-file exists, or else after --epochs.
"""

from __future__ import annotations

import argparse
import hashlib
import os
import shutil
from pathlib import Path

import numpy
import torch
from torch.utils.data import DataLoader, Dataset

CLASSES, SAMPLES_IN_A_CLASS, FEATURES = 4, 64, 1024
KEPT = 2
# Readers map this one file, as they would a tokenized corpus.
OFFSETS = "data/offsets.npy"


def make_dataset() -> None:
    generator = numpy.random.default_rng(1)
    for label in range(CLASSES):
        Path(f"data/{label}").mkdir(parents=True)
        for index in range(SAMPLES_IN_A_CLASS):
            numpy.save(f"data/{label}/{index}.npy", generator.normal(label / 10, size=FEATURES).astype("float32"))
    numpy.save(OFFSETS, generator.normal(size=(CLASSES * SAMPLES_IN_A_CLASS, FEATURES)).astype("float32"))


class Samples(Dataset):
    def __init__(self) -> None:
        self.paths = sorted(Path("data").glob("*/*.npy"))
        assert len(self.paths) == CLASSES * SAMPLES_IN_A_CLASS
        self.offsets = numpy.load(OFFSETS, mmap_mode="r")

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        path = self.paths[index]
        return torch.from_numpy(numpy.load(path) + self.offsets[index]), int(path.parent.name)


def save(epoch: int, state: dict) -> Path:
    folder = Path(f"epoch-{epoch}")
    folder.mkdir()
    with open(folder / "state.tmp", "wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())
    path = (folder / "state.tmp").rename(folder / "state.pt")
    (folder / "_SUCCESS").touch()
    if epoch > KEPT:
        shutil.rmtree(f"epoch-{epoch - KEPT}")
    return path


def train(epochs: int, stop_file: Path | None) -> None:
    torch.manual_seed(1)
    model = torch.nn.Sequential(torch.nn.Linear(FEATURES, 128), torch.nn.ReLU(), torch.nn.Linear(128, CLASSES))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    with open("train.log", "a") as log:
        for epoch in range(1, epochs + 1):
            # New workers are forked for each epoch, and inherit the open log and the mapping.
            loader = DataLoader(Samples(), batch_size=16, shuffle=True, num_workers=2, multiprocessing_context="fork")
            inputs = hashlib.sha256()
            for features, labels in loader:
                inputs.update(features.numpy().tobytes())
                optimizer.zero_grad()
                loss = torch.nn.functional.cross_entropy(model(features), labels)
                loss.backward()
                optimizer.step()
                print(epoch, loss.item().hex(), inputs.hexdigest(), file=log, flush=True)
            path = save(epoch, {"model": model.state_dict(), "optimizer": optimizer.state_dict()})
            # So a wrong byte in a checkpoint changes all that follows.
            state = torch.load(path)
            model.load_state_dict(state["model"])
            optimizer.load_state_dict(state["optimizer"])
            print(epoch, flush=True)
            if stop_file and stop_file.exists():
                return


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--make-dataset", action="store_true")
    parser.add_argument("--epochs", type=int, default=1_000_000)
    parser.add_argument("--stop-file", type=Path)
    arguments = parser.parse_args()
    if arguments.make_dataset:
        make_dataset()
    else:
        train(arguments.epochs, arguments.stop_file)


if __name__ == "__main__":
    main()
