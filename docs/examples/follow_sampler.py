#!/usr/bin/env python3
"""Tells tierfs each epoch's sample order, so that it fetches ahead of a PyTorch loader.

Run it on a folder in a mount, alone or under torchrun:  follow_sampler.py /mnt/data/train
"""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path

from torch.utils.data import DataLoader, Dataset, DistributedSampler


class Files(Dataset[int]):  # type: ignore[misc, unused-ignore]
    def __init__(self, root: Path) -> None:
        self.paths = sorted(path for path in root.rglob("*") if path.is_file())

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> int:
        return len(self.paths[index].read_bytes())  # decode the sample here


def main() -> None:
    root = Path(sys.argv[1]).absolute()
    dataset = Files(root)
    sampler = DistributedSampler(dataset, int(os.getenv("WORLD_SIZE", "1")), int(os.getenv("RANK", "0")))
    loader = DataLoader(dataset, batch_size=32, sampler=sampler, num_workers=2)
    for epoch in range(2):
        sampler.set_epoch(epoch)
        # A DistributedSampler gives the same order each time it is iterated within an epoch.
        order = "\n".join(str(dataset.paths[index]) for index in sampler)
        follow = ["tierfs", "warm", str(root), "--follow", "--background", "--from-file", "-"]
        subprocess.run(follow, input=order, text=True, check=True)
        print(f"epoch {epoch}: read {sum(int(batch.sum()) for batch in loader)} bytes")


if __name__ == "__main__":
    main()
