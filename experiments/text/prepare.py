"""Write CLINC150's tokens and MiniLM's weights, which come from the model hub, as NPZ files.

python -m experiments.text.prepare data_full.json DIRECTORY

The queries may also be a CSV file with the columns split, text and intent.
"""

import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
COLUMNS = ["split", "text", "intent"]
# The validation queries come last in train.npz, so that a fit can calibrate on just those.
FILES = {"train": ("train", "val"), "test": ("test",), "oos_test": ("oos_test",)}


def read_queries(path: Path) -> pd.DataFrame:
    """Shuffled, since the published order is by intent, and like queries have like lengths."""
    if path.suffix == ".json":
        splits = json.loads(path.read_bytes())
        rows = [(split, *query) for split, queries in splits.items() for query in queries]
        table = pd.DataFrame(rows, columns=COLUMNS)
    else:
        table = pd.read_csv(path, usecols=COLUMNS, dtype=str, keep_default_na=False)
    if missing := {split for splits in FILES.values() for split in splits} - {*table["split"]}:
        sys.exit(f"{path} has no queries in {', '.join(sorted(missing))}. Give data_full.json.")
    return table.sort_values(COLUMNS).sample(frac=1, random_state=0)


def tokenise(texts: list[str]) -> dict[str, np.ndarray]:
    """(rows, length) `ids` and `mask`, padded to the longest text."""
    from tokenizers import Padding, Tokenizer

    encoded = Tokenizer.from_pretrained(MODEL).compile().encode_batch(texts, padding=Padding())
    return {
        "ids": np.array([text.ids for text in encoded], np.int32),
        "mask": np.array([text.attention_mask for text in encoded], bool),
    }


def download_weights() -> dict[str, np.ndarray]:
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    return load_file(hf_hub_download(MODEL, "model.safetensors"))


def write(queries: pd.DataFrame, tokens: dict[str, np.ndarray], directory: Path) -> None:
    arrays = tokens | {"intent": queries["intent"].to_numpy(str)}
    for name, splits in FILES.items():
        rows = np.concatenate([np.flatnonzero(queries["split"] == split) for split in splits])
        np.savez_compressed(directory / name, **{key: a[rows] for key, a in arrays.items()})


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    queries, directory = read_queries(Path(sys.argv[1])), Path(sys.argv[2])
    tokens, weights = tokenise(queries["text"].tolist()), download_weights()
    directory.mkdir(parents=True, exist_ok=True)
    write(queries, tokens, directory)
    np.savez(directory / "minilm", **weights)
