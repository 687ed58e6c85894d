"""Write runs, models and stores with a released hopool, and the results that it gave for them.

    git worktree add ../released cf7ec92
    PYTHONPATH=../released/pipeline python tests/compatibility/write_fixture.py tests/compatibility/format_1.tar.xz

A committed archive is never written again. A release with a new format adds its own, and `test_released_formats.py`
tests every archive in this directory.
"""

import json
import os
import shutil
import sys
import tarfile
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import tifffile
import torch
import transformers
from PIL import Image
from scipy.ndimage import gaussian_filter

import hopool

CLASS_BLURS = {"across": (0.6, 3), "down": (3, 0.6), "round": (1.2, 1.2)}
IMAGES_PER_CLASS = 4
IN_PROCESS = {"workers": 0, "quiet": True}


def shrink_part(name, size=2):
    return {f"{name}.vocabulary": {"size": size, "sample": 300, "steps": 2}, f"{name}.descriptor.pca": 4}


SMALL = {"vocabulary": {"size": 6, "sample": 300, "steps": 2}, "descriptor.pca": 4, "adapt.layout": False}
CASES = {
    # The released version dropped a preset's companions once any recipe key was set, unless adapt.companions was too.
    "default": {
        "job": "default",
        "source": "colour",
        "settings": SMALL
        | {"adapt.companions": True, "adapt.layout": True, "split.train_per_class": 3}
        | shrink_part("companions.fisher")
        | shrink_part("companions.tone")
        | shrink_part("if_colour.colour")
        | shrink_part("if_colour.palette", 4),
    },
    "tuned": {"job": "fast", "source": "grey", "settings": SMALL | {"pooling.top": 3}},
    "kernel": {
        "job": "fast",
        "source": "shards",
        "settings": SMALL | {"classifier": {"kind": "svm", "kernel": "chi2"}, "fusion.residual": 0, "train.flip": True},
    },
    "tags": {
        "job": "fast",
        "source": "grey",
        "settings": SMALL | {"data.labels": "tags.csv", "coder.kind": "vlad", "classifier.solver": "iterative"},
    },
    "compact": {
        "job": "fast",
        "source": "grey",
        "settings": SMALL | {"signatures": {"precision": "int8", "projection": 6}},
    },
    "float": {"job": "fast", "source": "float", "settings": SMALL | {"descriptor.kind": "tone", "split.folds": 2}},
    "embeddings": {"job": "embeddings", "source": "vectors", "settings": {}},
    "network": {
        "job": "pretrained",
        "source": "colour",
        "settings": {"network": {"name": "network", "sides": 32, "precision": "float32"}},
    },
    "sweep": {"job": "fast", "source": "grey", "settings": SMALL, "grid": {"pooling.top": [2, 9]}},
}


def make_texture(class_name, seed, n_bands=1):
    """Return blurred noise (40, 40, n_bands) between 0 and 1. No two textures are alike."""
    noise = np.random.default_rng([len(class_name), seed]).normal(size=(40, 40, n_bands))
    blurred = gaussian_filter(noise, (*CLASS_BLURS[class_name], 0))
    return np.clip(0.5 + 0.2 * blurred / blurred.std(), 0, 1)


def write_images(root, seeds):
    """Write the same classes as grey PNG, colour JPEG, float TIFF and stored vectors, and as a tar file."""
    for class_name in CLASS_BLURS:
        for kind in ("grey", "colour", "float", "vectors"):
            (root / kind / class_name).mkdir(parents=True)
        for seed in seeds:
            name, grey = f"{class_name}/{seed}", make_texture(class_name, seed)[..., 0]
            Image.fromarray((15 * grey).astype(np.uint8) * 17).save(root / f"grey/{name}.png")
            Image.fromarray((255 * make_texture(class_name, seed, 3)).astype(np.uint8)).save(
                root / f"colour/{name}.jpg"
            )
            tifffile.imwrite(root / f"float/{name}.tif", (15 * grey).round().astype(np.float32) * 100 - 400)
            np.save(root / f"vectors/{name}.npy", np.abs(np.fft.rfft2(grey - 0.5))[1:12:3, 1:12:3].ravel())
    (root / "shards").mkdir()
    with tarfile.open(root / f"shards/{seeds[0]}.tar", "w") as archive:
        for path in sorted(root.glob("grey/*/*")):
            archive.add(path, path.relative_to(root / "grey"))


def write_inputs():
    write_images(Path("sources"), range(IMAGES_PER_CLASS))
    write_images(Path("new"), [IMAGES_PER_CLASS])
    rows = [
        f"{class_name}/{seed}.png,{class_name}{';odd' if seed % 2 else ''},{class_name}{seed // 2}"
        for class_name in CLASS_BLURS
        for seed in range(IMAGES_PER_CLASS + 1)
    ]
    Path("tags.csv").write_text("\n".join(["file,tags,patient", *rows]))
    torch.manual_seed(0)
    sizes = {"hidden_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    transformers.ViTModel(transformers.ViTConfig(image_size=32, patch_size=8, **sizes)).save_pretrained("network")
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained("network")


def write_case(name, case):
    source, directory = f"sources/{case['source']}", f"runs/{name}"
    if "grid" in case:
        run = hopool.sweep(case["job"], source, directory, case["grid"], case["settings"], **IN_PROCESS)
    else:
        run = hopool.run(case["job"], source, directory, case["settings"], **IN_PROCESS)
    queries = sorted(map(str, Path("new", case["source"].replace("shards", "grey")).glob("*/*")))
    hopool.encode(run, source, f"stores/{name}.zarr", **IN_PROCESS)
    for sample in Path(directory).glob("cache/descriptors-*"):  # They are large, and only relearning reads them.
        shutil.rmtree(sample)
    return case | {
        "queries": queries,
        "model": run.location.name,
        "store": run.store.name,
        "metrics": run.metrics,
        "test_ids": run.predictions()["id"].to_pylist(),
        "predictions": run.predict(queries),
        "scores": run.decision_function(queries).tolist(),
        "probabilities": run.predict_proba(queries).tolist(),
        "neighbours": hopool.search(directory, queries[0], 3, **IN_PROCESS).to_pydict(),
    }


def main():
    archive_path = Path(sys.argv[1]).resolve()
    with TemporaryDirectory() as directory:
        os.chdir(directory)
        write_inputs()
        Path("cases.json").write_text(json.dumps({name: write_case(name, case) for name, case in CASES.items()}))
        with tarfile.open(archive_path, "x:xz", preset=9) as archive:
            archive.add(".")


if __name__ == "__main__":
    main()
