import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from hopool import RequestError, load_job
from hopool.job.validation import iter_keys

ROOT = Path(__file__).parents[2]
NO_RESIDUAL = "fusion.residual=0"
CODER_FREE = "coder.kind=none pooling.order=3"
PYRAMID = "descriptor.coordinates=0 layout.spatial_weight=0.2 layout.spatial"


@pytest.mark.parametrize(
    ("overrides", "length"),
    [
        (f"{NO_RESIDUAL} vocabulary.size=600", 180_300),
        (f"{NO_RESIDUAL} vocabulary.size=800", 320_400),
        ("vocabulary.size=600 fusion.drop=[]", 265_356),
        ("vocabulary.size=1000", 628_500),
        ("modalities.colour.descriptor.kind=opponent fusion.drop=colour*colour", 960_400),
        (
            "vocabulary.size=1000 fusion.residual=0.2 modalities.c.vocabulary.size=400 "
            "fusion.drop=c*c,residual*residual,c*residual",
            1_028_500,
        ),
        (f"{NO_RESIDUAL} late.colour.descriptor.kind=opponent late.colour.fusion.residual=0", 640_800),
        (f"{NO_RESIDUAL} vocabulary.size=1000 {PYRAMID}=1x3,3x1,2x2 fusion.drop=spatial*spatial", 510_500),
        ("pooling.order=3 vocabulary.size=200", 1_353_400),
        ("pooling.order=1 vocabulary.size=40000", 40_000),
        ("pooling.order=1 vocabulary.size=32000 layout.spatial=1x1,1x3,3x1,2x2", 352_000),
        ("pooling.order=1 vocabulary.size=24000 layout.angles=1,3,6,9,12", 744_000),
        (f"{CODER_FREE} descriptor.pca=120 descriptor.coordinates=0", 295_240),
        (f"{CODER_FREE} descriptor.pca=120", 310_124),
        (f"{CODER_FREE} descriptor.pca=110 {PYRAMID}=1x1,1x3,3x1,2x2", 302_621),
        (f"{CODER_FREE} descriptor.pca=115 {PYRAMID}=1x1,2x2,3x3,4x4", 518_665),
        (
            f"{CODER_FREE} descriptor.pca=120 {PYRAMID}=1x1,1x3,3x1,2x2 "
            "layout.angles=1,3,6,9,12 layout.angle_weight=0.1",
            721_764,
        ),
        (f"{CODER_FREE} descriptor.pca=72 descriptor.coordinates=0 layout.spatial=1x1,1x3,3x1,2x2", 713_064),
        ("coder.kind=none descriptor.coordinates=0 layout.spatial=1x1,1x3,3x1,2x2", 90_816),
        ("coder.kind=vlat vocabulary.size=256 descriptor.pca=78", 829_440),
        ("coder.kind=fisher vocabulary.size=2048 descriptor.pca=78", 327_680),
    ],
)
def test_signature_lengths_match_the_papers(overrides, length):
    assert load_job("dense", overrides.split()).n_features == length


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("split.train_per_clas=5", "unknown key split.train_per_clas; did you mean split.train_per_class"),
        ("alpha=0.1", "did you mean coder.alpha"),
        ("dictionary.size=5", "did you mean vocabulary.size"),
        ("modalities.c.coder.alfa=1", "did you mean modalities.c.coder.alpha"),
        ("seed=abc", "seed cannot be 'abc'"),
        ("coder.alpha=nan", "coder.alpha cannot be"),
        ("coder.kind=fishr", "coder.kind cannot be 'fishr'.*'fisher'"),
        ("coder=fisher", "it is a table of keys"),
        ("seed", "KEY=VALUE"),
        ("data.path_pattern=(?P<label>", "not a valid regular expression"),
        ("data.path_pattern=[a-z](?P<class>.)", r"named groups among label.*'\[a-z\].* has class"),
        ("image.value_range=9,1", "black < white"),
        ("grid.radii=12", "pairs"),
        ("coder.kind=fisher pooling.operator=max", "gamma or average; got max"),
        ("coder.kind=vlad pooling.order=2", "requires pooling.order = 1"),
        ("coder.kind=fisher vocabulary.kind=kmeans", "needs vocabulary.kind = mixture"),
        ("coder.kind=fisher fusion.residual=0.2", "no codes to take products of"),
        ("classifier.kernel=chi2", "needs non-negative values"),
        ("coder.kind=vlad classifier.kernel=intersection", "needs non-negative values"),
        ("coder.kind=none descriptor.pca=20 pooling.operator=max", "signed"),
        ("pooling.spectral=log pooling.order=3 vocabulary.size=20", "log requires pooling.order = 2; got 3"),
        ("pooling.spectral=power pooling.operator=at_n", "gamma or maxexp; got at_n"),
        ("fusion.drop=colour*colour", "the modalities are main, residual"),
        ("pooling.order=3", r"85,653,600 values \(342.6 MB\)"),
        ("coder.kind=vlag descriptor.pca=80", "VLAG's metrics"),
        ("vocabulary.size=500 vocabulary.sample=100", "more than the 100 descriptors sampled"),
        ("storage.endpoint=https://key:hunter2@127.0.0.1", "^(?!.*hunter2).*credentials"),
    ],
)
def test_invalid_job_raises_a_one_line_error(overrides, message):
    with pytest.raises(RequestError, match=message) as caught:
        load_job("dense", overrides.split())
    assert "\n" not in str(caught.value)


def test_file_overrides_its_preset_and_is_overridden_by_options(tmp_path):
    (tmp_path / "labels.csv").touch()
    file = tmp_path / "job.toml"
    file.write_bytes(
        b'\xef\xbb\xbfpreset = "Fast"\r\n[Coder]\r\nKind = "LLC"\r\nalpha = 0.3\r\n[data]\r\nlabels = "labels.csv"\r\n'
    )
    job = load_job(file, ["coder.alpha = 0.2", "data.id_column=007", "pooling.top="])
    assert (job.coder.kind, job.coder.alpha, job.data.id_column, job.pooling.top) == ("llc", 0.2, "007", 15)
    assert (job.vocabulary.size, job.data.labels) == (load_job("fast").vocabulary.size, str(tmp_path / "labels.csv"))


@pytest.mark.parametrize(
    ("content", "message"), [(b"seed = ", "TOML"), ("seed = 1".encode("utf-16"), "UTF-8"), (None, "neither")]
)
def test_unreadable_job_file_is_rejected(tmp_path, content, message):
    if content:
        (tmp_path / "job.toml").write_bytes(content)
    with pytest.raises(RequestError, match=message):
        load_job(tmp_path / "job.toml")


def test_every_key_is_documented():
    documented = set(re.findall(r"`([\w.]+)`", (ROOT / "docs/settings.md").read_text("utf-8")))
    assert {
        key for key in iter_keys() if "NAME" not in key or re.fullmatch(r"(late|modalities).NAME.weight", key)
    } <= documented


@pytest.mark.parametrize("page", ["settings", "descriptors"])
def test_documented_jobs_load(page):
    blocks = re.findall(r"```toml\n(.*?)```", (ROOT / f"docs/{page}.md").read_text("utf-8"), re.DOTALL)
    assert blocks
    assert all(load_job(tomllib.loads(block)).n_features for block in blocks)


@pytest.mark.parametrize(
    ("preset", "settings", "trials"),
    [
        ("dense", {}, 50),
        ("fast", {}, 25),
        ("default", {"pooling.order": 1}, 1),
        ("fast", {"pooling.order": 1}, 1),
        ("fast", {"pooling.order": 1, "pooling.operator": "maxexp"}, 50),
        ("fast", {"pooling.order": 1, "pooling.trials": 4}, 4),
    ],
)
def test_default_trials_depend_on_the_pooling_settings(preset, settings, trials):
    assert load_job(preset, settings).pooling.trials == trials


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("data.label_separator= ", " "),
        ("data.unknown_labels=[-1, NA]", ("-1", "NA")),
        ("data.unknown_labels=[0]", ("0",)),
        ("data.path_pattern=[a-z](?P<label>.)[0-9]", "[a-z](?P<label>.)[0-9]"),
        ("image.value_range=-1000,400", (-1000.0, 400.0)),
        ("layout.spatial=[1x1,2x3]", ((1, 1), (2, 3))),
    ],
)
def test_command_line_value_is_parsed_by_its_key_type(override, expected):
    assert load_job("default", [override]).get_value(override.partition("=")[0]) == expected


@pytest.mark.skipif(sys.version_info < (3, 15), reason="requires lazy imports")
def test_importing_the_job_package_imports_no_kernel_library():
    code = (
        "import sys, hopool.job.fingerprints, hopool.job.stored_presets; print({'numba', 'scipy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
