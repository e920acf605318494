"""Six methods on CLINC150's intents with a pretrained MiniLM, and out-of-scope queries.

uqflax compare --config=configs/clinc150.py --workdir=runs/clinc150

Run it in the repository's root, after preparing the data as experiments/text/README.md says.
"""

FILES = "runs/clinc150_data"


def network(arguments: str = "") -> str:
    return f"experiments.text.classifier.Classifier(weights='{FILES}/minilm.npz', {arguments})"


def get_config() -> dict:
    return {
        "data": f"{FILES}/train.npz",
        "test_data": f"{FILES}/test.npz",
        "ood": {"out_of_scope": f"{FILES}/oos_test.npz"},
        "target": ("intent",),
        # The last 3,000 of the 18,000 rows are the published validation set. Just those calibrate.
        "time_ordered": True,
        "calibration_fraction": 1 / 6,
        "validation_fraction": 0.0,
        "network": network(),
        "trainable": ("head",),
        "steps": 1200,
        "batch_size": 128,
        "learning_rate": 3e-3,
        "weight_decay": 0.01,
        "methods": {
            "single": "ensemble(members=1)",
            "dropout": "dropout(passes=10)",
            "laplace": "laplace(draws=64, curvature='last_layer_diagonal', temperature=0.03)",
            "sngp": "sngp(draws=64, random_features=2048, length_scale=2.0, prior_scale=4.0)",
            "heads": "ensemble(members=8)",
            "adapters": {
                "method": "ensemble(members=4)",
                "network": network("adapted=3, rank=16, dropout=0.3"),
                "trainable": ("head", "*.lora_*"),
                "steps": 700,
                "batch_size": 64,
                "learning_rate": 2.5e-3,
            },
        },
    }
