"""Prints the checkpoint in a folder that the Trainer would resume from, and the one that the recipe would."""

import json
import sys
from pathlib import Path

from folders import newest_marked
from transformers.trainer_utils import get_last_checkpoint

run = Path(sys.argv[1])
picks = {"get_last_checkpoint": get_last_checkpoint(run), "newest_marked": newest_marked(run, "trainer_state.json")}
print(json.dumps({"event": "picked"} | {name: Path(path).name for name, path in picks.items()}))
