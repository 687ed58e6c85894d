import numpy as np
import pytest

import hopool
from hopool.methods.classifiers.pseudo_labels import Parameters, compute_influences, estimate_pool
from hopool.methods.classifiers.targets import Targets
from samples import CLASSES, cut_texture_tile, run_tiny_job, save_image, write_textures

CENTRES = np.random.default_rng(1).normal(size=(16, 200))


def draw_vectors(rng, classes):
    vectors = CENTRES[classes] + 3 * rng.normal(size=(len(classes), 200))
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def measure_accuracies(rng, pool_classes, encode_labels=lambda labels: labels):
    """Return the accuracy on four classes without and with the pool, and whether the pool was used."""
    labelled, test = np.arange(20) % 4, np.arange(800) % 4
    x, x_test = draw_vectors(rng, np.append(labelled, pool_classes)), draw_vectors(rng, test)
    y = encode_labels(labelled)
    y = np.concatenate([y, np.full((len(pool_classes), *y.shape[1:]), -1, y.dtype)])
    models = hopool.KernelClassifier().fit(x[:20], y[:20]), hopool.KernelClassifier().fit(x, y)
    return *(np.mean(model.predict(x_test) == encode_labels(test)) for model in models), models[1].self_trained_


@pytest.mark.parametrize(
    "encode_labels",
    [lambda labels: labels, lambda labels: np.array(list("abcd"), object)[labels], lambda labels: np.eye(4)[labels]],
    ids=["integers", "strings", "concepts"],
)
def test_unlabelled_rows_remove_a_third_of_the_errors(rng, encode_labels):
    before, after, is_used = measure_accuracies(rng, np.arange(400) % 4, encode_labels)
    assert is_used
    assert 1 - after < 2 / 3 * (1 - before)


@pytest.mark.parametrize("pool_classes", [np.repeat(range(4), [375, 15, 15, 15]), np.arange(400) % 16, [0], [0, 1, 2]])
def test_skewed_foreign_or_tiny_pool_costs_under_a_point(rng, pool_classes):
    before, after, _ = np.mean([measure_accuracies(rng, np.array(pool_classes)) for _ in range(4)], axis=0)
    assert after > before - 0.01


def test_minus_one_is_a_class_beside_one_other_or_on_request(rng):
    x = draw_vectors(rng, np.arange(30) % 3)
    assert hopool.KernelClassifier().fit(x, np.arange(30) % 2 * 2 - 1).classes_.tolist() == [-1, 1]
    assert hopool.KernelClassifier(unlabelled=None).fit(x, np.arange(30) % 3 - 1).classes_.tolist() == [-1, 0, 1]


def test_ridge_influences_are_leave_one_out_predictions(rng):
    x = draw_vectors(rng, np.arange(12) % 3)
    x -= x.mean(axis=0)
    parameters = Parameters(graph_weight=0)
    expected = np.zeros((12, 12))
    for row in range(12):
        others = np.delete(x, row, axis=0)
        weights = np.linalg.solve(others @ others.T + parameters.penalty * np.eye(11), others @ x[row])
        expected[row] = np.insert(weights, row, 0)
    expected *= 12 / np.abs(expected).sum()
    np.testing.assert_allclose(compute_influences(x @ x.T, parameters), expected, atol=1e-4)


def test_pool_shares_and_distance_are_estimated(rng):
    labelled, shares = np.arange(80) % 4, np.array([0.7, 0.1, 0.1, 0.1])
    targets = Targets.from_dense("multi_class", 2 * np.eye(4, dtype=int)[labelled] - 1)
    x = draw_vectors(rng, np.append(labelled, np.repeat(range(4), (400 * shares).astype(int))))
    estimate, distance = estimate_pool(x @ x.T, np.arange(480) < 80, targets, 0.01)
    np.testing.assert_allclose(estimate, shares, atol=0.07)
    assert distance == pytest.approx(((shares - 0.25) ** 2).sum() / 0.75, rel=0.3)


def get_pool_size(run):
    return run.metrics["training"].get("self_training", {}).get("n_unlabelled", 0)


@pytest.mark.usefixtures("skip_report")
def test_tested_model_sees_no_test_image_nor_its_copy_nor_its_group(tmp_path):
    source = write_textures(tmp_path / "in", 10)
    save_image(source / "copy.jpg", cut_texture_tile("grass", 3))
    # Each class has three training images, one test image, and six without a label.
    cells = ["{0},train,a{0}"] * 3 + ["{0},test,b{0}", ",,b{0}", ",test,c{0}", ",,", *[",,d{0}"] * 3]
    rows = [f"{name}{index:02}.png,{cell.format(name)}" for name in CLASSES for index, cell in enumerate(cells)]
    (source / "labels.csv").write_text("\n".join(["file,label,split,patient", *rows, "copy.jpg,,,e"]))
    run = run_tiny_job(source, tmp_path / "run", {"data.labels": "labels.csv"})
    expected = {f"{name}/{name}{index:02}.png" for name in CLASSES for index in (0, 1, 2, 3, 7, 8, 9)}
    assert set(run.signatures()[1]) == expected
    assert (get_pool_size(run), run.metrics["n_train"], run.metrics["n_test"]) == (9, 9, 3)


def test_pool_is_bounded_and_reported(tmp_path):
    source = write_textures(tmp_path / "in", 4)
    for index in range(12):
        save_image(source / f"Unlabeled/{index}.png", cut_texture_tile(CLASSES[index % 3], 20 + index))
    run = run_tiny_job(source, tmp_path / "run", {"train.max_unlabelled": 5})
    assert (run.classes, get_pool_size(run), run.metrics["n_encoded"]) == (list(CLASSES), 5, 17)
    assert "from 5 unlabelled images" in (tmp_path / "run/report.html").read_text()
    assert get_pool_size(run_tiny_job(source, tmp_path / "run", {"train.max_unlabelled": 0})) == 0


def test_class_with_one_label_leaves_the_other_probabilities_informative(rng):
    classes, test = np.append(np.arange(60) % 3, 3), np.arange(300) % 3
    model = hopool.KernelClassifier().fit(draw_vectors(rng, classes), classes)
    assert model.predict_proba(draw_vectors(rng, test))[np.arange(300), test].mean() > 0.9
