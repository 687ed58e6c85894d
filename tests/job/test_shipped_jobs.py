import json
from pathlib import Path

import pytest

from hopool import load_job
from hopool.job.fingerprints import compute_encoder_fingerprint, compute_fingerprint
from hopool.job.loading import list_presets

JOB_DIRECTORY = Path(__file__).parents[2] / "jobs"
JOB_FILES = sorted(JOB_DIRECTORY.rglob("*.toml"))
# Each job's fingerprint and adaptations under hopool 0.1.0, which measured the published results.
RELEASED_JOBS = json.loads(Path(__file__).with_name("shipped_jobs.json").read_text("utf-8"))


@pytest.mark.parametrize("name", RELEASED_JOBS)
def test_job_file_resolves_to_its_released_method(name):
    job = load_job(JOB_DIRECTORY / name)
    settings = job.split, job.classifier, job.metrics, job.late_weights, job.seed, job.train.flip
    fingerprint = compute_fingerprint("model", compute_encoder_fingerprint(job, {}), *settings)
    adaptations = [key for key, is_enabled in job.adapt if is_enabled and key not in ("intensity", "tiles")]
    assert [fingerprint, adaptations] == RELEASED_JOBS[name]


def test_paper_jobs_keep_their_protocols():
    jobs = [load_job(file) for file in JOB_DIRECTORY.glob("*/*.toml")]
    assert {(job.split.group_near_duplicates, job.adapt.intensity, job.notes) for job in jobs} == {(False, False, ())}


@pytest.mark.parametrize("source", [*list_presets(), *JOB_FILES], ids=lambda source: Path(source).name)
def test_job_survives_a_json_round_trip(source):
    job = load_job(source)
    assert load_job(json.loads(job.model_dump_json(exclude_none=True))) == job


@pytest.mark.parametrize("preset", list_presets())
def test_presets_that_read_pixels_adapt_intensity(preset):
    job = load_job(preset)
    assert job.adapt.intensity is not job.reads_arrays
