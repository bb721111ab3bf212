"""Downloads some files of a repository into HF_HOME, and prints the SHA-256 of each."""

from __future__ import annotations

import hashlib
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from huggingface_hub import hf_hub_download


def digest(name: str) -> str:
    return hashlib.sha256(Path(hf_hub_download(sys.argv[1], name)).read_bytes()).hexdigest()


if __name__ == "__main__":
    with ThreadPoolExecutor(4) as pool:
        print(json.dumps(dict(zip(sys.argv[2:], pool.map(digest, sys.argv[2:]), strict=True))))
