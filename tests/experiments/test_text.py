"""MiniLM against independent forward passes, and the files of the CLINC150 study."""

import json
import os

import jax
import numpy as np
import pytest
from flax import nnx
from scipy.special import erf, softmax

from experiments.text import prepare
from experiments.text.minilm import MiniLM

WIDTH, WORDS, LENGTH = 64, 20, 40
TABLES, PARTS = ("word", "position", "token_type"), ("weight", "bias")
DENSE = "attention.self.query attention.self.key attention.self.value attention.output.dense"
DENSE = [*DENSE.split(), "intermediate.dense", "output.dense"]


def random_checkpoint(rng):
    shapes = {f"embeddings.{name}_embeddings.weight": (LENGTH, WIDTH) for name in TABLES}
    norms = "embeddings", "encoder.layer.0.attention.output", "encoder.layer.0.output"
    shapes |= {f"{name}.LayerNorm.{part}": (WIDTH,) for name in norms for part in PARTS}
    for name in DENSE:
        shapes[f"encoder.layer.0.{name}.weight"] = WIDTH, WIDTH
        shapes[f"encoder.layer.0.{name}.bias"] = (WIDTH,)
    return {name: rng.normal(0, 0.4, shape).astype("float32") for name, shape in shapes.items()}


def one_sentence(weights, ids):
    """A BERT of one layer and two heads, in NumPy and with no padding."""

    def dense(name, h):
        matrix, bias = (weights[f"encoder.layer.0.{name}.{part}"] for part in PARTS)
        return h @ matrix.T + bias

    def norm(name, h):
        scale, bias = (weights[f"{name}.LayerNorm.{part}"] for part in PARTS)
        return (h - h.mean(1, keepdims=True)) / h.std(1, keepdims=True) * scale + bias

    words, positions, types = (weights[f"embeddings.{name}_embeddings.weight"] for name in TABLES)
    h = norm("embeddings", words[ids] + positions[: len(ids)] + types[0])
    heads = zip(*(np.hsplit(dense(name, h), 2) for name in DENSE[:3]), strict=True)
    attended = np.hstack([softmax(q @ k.T / 32**0.5, axis=1) @ v for q, k, v in heads])
    h = norm("encoder.layer.0.attention.output", h + dense(DENSE[3], attended))
    up = dense(DENSE[4], h)
    h = norm("encoder.layer.0.output", h + dense(DENSE[5], up * (1 + erf(up / 2**0.5)) / 2))
    return h.mean(0) / np.linalg.norm(h.mean(0))


def test_packed_tokens_give_each_sentence_its_own_embedding():
    rng = np.random.default_rng(0)
    weights, ids = random_checkpoint(rng), rng.integers(WORDS, size=(4, LENGTH))
    encode = jax.jit(lambda *x: MiniLM(weights, nnx.Rngs(0), adapted=1)(*x))
    # Four rows have room for 86 tokens. These leave some, fill it, overflow it and have no padding.
    for lengths in [1, 40, 7, 3], [40, 2, 40, 4], [40, 3, 40, 4], [40] * 4:
        found = encode(ids, np.arange(LENGTH) < np.c_[lengths])
        wanted = [one_sentence(weights, row[:n]) for row, n in zip(ids, lengths, strict=True)]
        np.testing.assert_allclose(found, wanted, atol=1e-4)


def test_the_validation_queries_come_last_and_keep_their_intents(tmp_path):
    sizes = {"oos_val": 2, "val": 3, "train": 9, "oos_test": 4, "test": 5, "oos_train": 2}
    published = {split: [[str(i), f"{split} {i}"] for i in range(n)] for split, n in sizes.items()}
    (file := tmp_path / "data_full.json").write_text(json.dumps(published))
    queries = prepare.read_queries(file)
    prepare.write(queries, {"ids": queries[["text", "text"]].to_numpy(int)}, tmp_path)
    for name, splits in ("train", ["train", "val"]), ("test", ["test"]), ("oos_test", ["oos_test"]):
        with np.load(tmp_path / f"{name}.npz") as file:
            ids, y = file["ids"], file["intent"]
        rows = [split for split in splits for _ in range(sizes[split])]
        assert list(y) == [f"{split} {i}" for split, i in zip(rows, ids[:, 0], strict=True)]
        assert len(set(y)) == len(y)


def test_a_file_without_a_split_is_refused(tmp_path):
    (file := tmp_path / "queries.csv").write_text("split,text,intent\ntrain,hi,a\ntest,no,b\n")
    with pytest.raises(SystemExit, match="no queries in oos_test, val"):
        prepare.read_queries(file)


@pytest.mark.skipif(not os.environ.get("UQFLAX_TEST_HUB"), reason="It downloads 180 MB.")
def test_the_pretrained_encoder_matches_its_onnx_export():
    import onnxruntime
    from huggingface_hub import hf_hub_download

    texts = ["hi", "What's 20% of £35, s'il vous plaît?", "set a timer", "is it raining " * 20]
    x = prepare.tokenise(texts)
    ids, mask = x["ids"].astype("int64"), x["mask"].astype("int64")
    export = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    given = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
    wanted = (onnxruntime.InferenceSession(export).run(None, given)[0] * mask[..., None]).sum(1)
    wanted /= np.linalg.norm(wanted, axis=1, keepdims=True)
    encoder = MiniLM(prepare.download_weights(), nnx.Rngs(0), adapted=2)
    found = nnx.jit(MiniLM.__call__)(encoder, **x)
    np.testing.assert_allclose(found, wanted, atol=1e-5)
