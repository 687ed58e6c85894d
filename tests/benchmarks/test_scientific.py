import numpy as np
import pytest

import hopool
import scientific
from hopool.methods.classifiers.targets import Targets
from hopool.stages.tile_trial import choose_tile_size
from hopool.stages.training_set import open_memory_training_set
from samples import run_tiny_job, save_image


@pytest.mark.usefixtures("skip_report")
def test_baseline_is_scored_on_the_runs_test_groups(tmp_path, rng, capsys):
    for well, site in np.ndindex(12, 2):
        save_image(tmp_path / f"in/{well}_{site}.png", scientific.make_surface(rng, (48, 48)) // 2 + 10 * well)
    (tmp_path / "in/doses.txt").write_text("".join(f"x {well + 0.5}\n" for well in range(1, 12)))
    data = {"labels": "doses.txt", "id_column": "#", "label_column": "column 2", "label_level": "group"}
    run = run_tiny_job(tmp_path / "in", tmp_path / "run", {"data": data | {"path_pattern": r"(?P<group>\d+)_"}})
    assert all(float(row["id"]) + 0.5 == row["label"] for row in run.predictions().to_pylist())
    scientific.main(["baseline", str(tmp_path / "run")])
    output = capsys.readouterr().out
    assert f"| hopool | {run.metrics['mae']:.2f} | {run.metrics['r2']:.2f} |" in output
    assert f"| constant | {run.metrics['constant_mae']:.2f} |" in output


@pytest.mark.parametrize("is_detail", [True, False])
def test_tiles_are_chosen_only_for_a_detail_that_shrinking_removes(rng, is_detail):
    images = [scientific.make_surface(rng, (256, 256)) for _ in range(16)]
    for image in images[::2]:
        if is_detail:
            image[:] = scientific.add_weave(rng, image)
        else:
            image[:128] //= 2
    targets = Targets.from_dense("multi_class", np.tile([[1, -1], [-1, 1]], (8, 1)))
    job = hopool.load_job("fast", {"image.max_side": 32})
    summary = {"shrink_factor": 8, "side": 32, "has_colour": False, "layout": 0, "mirror": False}
    with open_memory_training_set(images, targets) as training:
        assert choose_tile_size(job, summary, training) == (256 if is_detail else None)
