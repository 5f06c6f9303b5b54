"""What attacks recover from Fashion-MNIST: images from updates, and membership from a trained model."""

import tempfile
from pathlib import Path

from ddpsa_actors import load_scenario, run
from ddpsa_actors.learning.data.arrays import read_idx
from ddpsa_actors.threats import attack, probe

_DEFENCES = "unprotected", "clipped", "noised", "shared", "split-models", "noised-shared"
_IMAGES, _REFERENCES = 2000, 8
_MEMORISES = {
    "data": {"task": "classification", "split": [0.5, 0, 0.5]},
    "model": {"kind": "mlp", "hidden": [64]},
    "training": {"rounds": 200, "learning_rate": 0.01},
    "sharing": {"scheme": "none"},
}
_PROTECTIONS = {
    "no privacy": {"clipping": {"method": "none"}, "privacy": {"mechanism": "none"}},
    "epsilon 1": {
        "clipping": {"method": "static"},
        "privacy": {"mechanism": "gaussian", "epsilon_total": 1.0, "delta": 1e-5},
    },
}


def inversion() -> None:
    print("\nThe inversion score for one image, and its chance")
    probes = [(f"inversion-{each}", {}) for each in _DEFENCES] + [("inversion-unprotected", {"model.kind": "cnn"})]
    for name, keys in probes:
        for coalition in probe(name, overrides=keys).summary["coalitions"]:
            found, members = coalition["attacks"]["inversion"], ", ".join(coalition["members"])
            print(
                f"  {name:<26}{keys.get('model.kind', ''):<5}{members:<32}{found['score']:5.2f} {found['chance']:5.2f}"
            )


def membership() -> None:
    print(f"\nMembership inference on {_IMAGES // 2:,} training images, by loss and with {_REFERENCES} references")
    fashion = load_scenario("fashion-mnist")
    images = read_idx(Path(str(fashion.data.path)), fashion.data, fashion.training.memory_gb)
    data = images.x[:_IMAGES].reshape(_IMAGES, -1), images.y[:_IMAGES]
    for name, tables in _PROTECTIONS.items():
        for seed in range(3):
            with tempfile.TemporaryDirectory() as folder:
                run(_MEMORISES | tables, data=data, seed=seed, out=folder)
                found = attack(folder, _REFERENCES, data=data)
            rates = found.reference or {}
            print(f"  {name}, seed {seed}: AUC {found.loss['auc']:.2f} and {rates['auc']:.2f}, ", end="")
            print(f"{rates['tpr_at_1_percent']:.1%} found at 1% false positives", flush=True)
