"""Fails unless the model in a folder gives the same outputs as the Hub's own download of that commit."""

import sys
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from transformers import AutoModel, AutoTokenizer

NEEDED_FILES = ["config.json", "model.safetensors", "tokenizer*", "special_tokens_map.json", "vocab.txt"]


def outputs(folder: str) -> torch.Tensor:
    tokens = AutoTokenizer.from_pretrained(folder)(["A model, read through a mount."], return_tensors="pt")
    with torch.no_grad():
        return AutoModel.from_pretrained(folder)(**tokens).last_hidden_state


def main() -> None:
    mount, model, commit = sys.argv[1:]
    from_mount = outputs(mount)
    download = snapshot_download(model, revision=commit, allow_patterns=NEEDED_FILES)
    assert from_mount.abs().sum() > 0
    assert torch.equal(from_mount, outputs(download))
    for file in filter(Path.is_file, Path(download).iterdir()):
        assert (Path(mount) / file.name).read_bytes() == file.read_bytes(), file.name


if __name__ == "__main__":
    main()
