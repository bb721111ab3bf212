"""The transformers Trainer. Run it alone or under torchrun.

Rank 0 writes the model and the optimizer, and the marker `trainer_state.json` last.

One node: the default mount.
Several nodes: the default mount, and the subclass below.

`save_total_limit` removes a folder's files in no set order. So a job killed just then can leave an old
checkpoint with its marker and without some files, as on a local disk. The newest one is not touched.
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import folders
import torch
import toy
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

MARKER = "trainer_state.json"


class OrderedTrainer(Trainer):  # type: ignore[misc, unused-ignore]
    """Each rank saves its own random state, and the Trainer does not wait for the others before the marker."""

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        if self.args.process_index > 0:
            with open(Path(output_dir) / f"rng_state_{self.args.process_index}.pth", "rb") as file:
                os.fsync(file.fileno())
        self.accelerator.wait_for_everyone()


class Report(TrainerCallback):  # type: ignore[misc, unused-ignore]
    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if state.global_step:
            toy.report("resumed", state.global_step, parts["model"].state_dict(), parts["optimizer"].state_dict())

    def on_step_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        toy.report("saving", state.global_step, parts["model"].state_dict(), parts["optimizer"].state_dict())


def main() -> None:
    arguments = toy.parser(__doc__).parse_args()
    config = GPT2Config(vocab_size=256, n_positions=8, n_embd=64, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    samples = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(256, (64, 8))]
    settings = TrainingArguments(
        output_dir=str(arguments.run),
        max_steps=arguments.steps,
        save_steps=1,
        save_total_limit=toy.KEEP,
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
    )
    trainer = OrderedTrainer(GPT2LMHeadModel(config), settings, train_dataset=samples, callbacks=[Report()])

    # Not `resume_from_checkpoint=True`: that takes the highest number, with or without a marker.
    folder = folders.resume_point(arguments.run, MARKER, settings.process_index, trainer.accelerator.wait_for_everyone)
    trainer.train(resume_from_checkpoint=str(folder) if folder else None)


if __name__ == "__main__":
    main()
