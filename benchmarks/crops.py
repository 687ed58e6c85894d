"""Write labelled 64-pixel crops of the JPEGs in SOURCE/<class>/ as WebDataset tar shards.

python benchmarks/crops.py scene15 crops --count 1000000

Every tenth shard is a test shard, cropped from photographs that no training shard uses.
"""

import argparse
import io
import tarfile
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path

import numpy as np
from PIL import Image

CROP_SIDE = 64
MAX_CROPS_PER_SHARD = 10_000


@cache
def load_photographs(directory):
    """Return (class name, grey image at half size) for each JPEG."""
    return [(path.parent.name, Image.open(path).convert("L").reduce(2)) for path in sorted(directory.glob("*/*.jpg"))]


def write_shard(source, output_directory, crop_count, shard_index):
    is_test = shard_index % 10 == 9
    photographs = [pair for index, pair in enumerate(load_photographs(source)) if (index % 10 == 9) == is_test]
    path = output_directory / ("test" if is_test else "train") / f"{shard_index:05}.tar"
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as tar:
        for index, (choice, x, y) in enumerate(np.random.default_rng(shard_index).random((crop_count, 3))):
            label, photograph = photographs[int(choice * len(photographs))]
            left = int(x * (photograph.width - CROP_SIDE))
            top = int(y * (photograph.height - CROP_SIDE))
            jpeg = io.BytesIO()
            photograph.crop((left, top, left + CROP_SIDE, top + CROP_SIDE)).save(jpeg, "JPEG", quality=85)
            for suffix, content in (("jpg", jpeg.getvalue()), ("cls", label.encode())):
                entry = tarfile.TarInfo(f"{index:05}.{suffix}")
                entry.size = len(content)
                tar.addfile(entry, io.BytesIO(content))


def write_shards(source, output_directory, count):
    crops_per_shard = min(MAX_CROPS_PER_SHARD, count // 10)
    write = partial(write_shard, source, output_directory, crops_per_shard)
    with ProcessPoolExecutor() as pool:
        list(pool.map(write, range(count // crops_per_shard)))


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--count", type=int, default=100_000)
    options = parser.parse_args(arguments)
    write_shards(options.source, options.output_directory, options.count)


if __name__ == "__main__":
    main()
