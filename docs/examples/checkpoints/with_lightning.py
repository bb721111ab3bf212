"""Lightning with DDP. Run it alone or under torchrun.

A checkpoint is one file, which rank 0 writes. An object is in the bucket whole or not at all, so it needs no marker.

One node or several: the default mount. Keep the mount point the same, or Lightning forgets what it has to rotate.
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import folders
import lightning
import torch
import toy
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO


class SaveAndRename(TorchCheckpointIO):  # type: ignore[misc, unused-ignore]
    """Lightning saves in TMPDIR and copies to the final name, where a job that is killed leaves half a file."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        torch.save(checkpoint, f"{path}.tmp")
        os.replace(f"{path}.tmp", path)


class Toy(lightning.LightningModule):  # type: ignore[misc, unused-ignore]
    def __init__(self) -> None:
        super().__init__()
        self.network = toy.model()

    def configure_optimizers(self) -> Any:
        return torch.optim.Adam(self.parameters())

    def training_step(self, batch: Any) -> Any:
        self.log("age", float(self.global_step))
        return toy.loss(self.network)

    def on_train_start(self) -> None:
        if self.global_step:
            toy.report("resumed", self.global_step, self.state_dict(), self.trainer.optimizers[0].state_dict())

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        toy.report("saving", self.global_step, checkpoint["state_dict"], checkpoint["optimizer_states"])


def newest(run: Path) -> Path | None:
    return max(run.glob("step=*.ckpt"), key=lambda path: int(path.stem.removeprefix("step=")), default=None)


def main() -> None:
    arguments = toy.parser(__doc__).parse_args()
    # To keep the newest few, Lightning needs a metric that grows.
    saves = ModelCheckpoint(
        arguments.run, filename="{step}", every_n_train_steps=1, save_top_k=toy.KEEP, monitor="age", mode="max"
    )
    trainer = lightning.Trainer(
        accelerator="cpu",
        strategy="ddp",
        devices=int(os.getenv("LOCAL_WORLD_SIZE", "1")),
        num_nodes=int(os.getenv("GROUP_WORLD_SIZE", "1")),
        max_steps=arguments.steps,
        callbacks=[saves],
        plugins=[SaveAndRename()],
        logger=False,
        enable_progress_bar=False,
    )
    arguments.run.mkdir(parents=True, exist_ok=True)
    # After a crash, run `tierfs sync` on rank 0's node before any rank starts, so that all find the same file.
    folders.tierfs("refresh", arguments.run)
    trainer.fit(Toy(), torch.utils.data.DataLoader(range(1000)), ckpt_path=newest(arguments.run))


if __name__ == "__main__":
    main()
