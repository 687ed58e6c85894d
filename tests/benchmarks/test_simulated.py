import re

import pytest

import simulated
from samples import write_textures

SETTINGS = ["--set=vocabulary.size=16", "--set=vocabulary.steps=2", "--set=adapt.layout=false"]


def test_makespan_gives_each_task_to_the_first_free_worker():
    assert simulated.compute_makespan([4, 1, 1, 3], 2) == 5


@pytest.mark.usefixtures("skip_report")
def test_projection_is_busy_when_images_are_slow(textures, tmp_path, capsys):
    baseline = write_textures(tmp_path, count=4)
    simulated.main(
        [str(textures), "--workers=2", "--image-seconds=100", "--project=3600", f"--baseline={baseline}", *SETTINGS]
    )
    shares = dict(re.findall(r"(\w+), 3,600 images, 2 workers: busy (\d+)%", capsys.readouterr().out))
    assert shares.keys() == {"run", "index", "predict"}
    assert min(map(int, shares.values())) > 90
