"""The page that `hopool suggest` writes, in a real browser."""

import os
import shutil
import time

import pytest

import hopool
from samples import TINY_JOB, cut_texture_tile, run_tiny_job, save_image

webdriver = pytest.importorskip("selenium.webdriver")
Keys = webdriver.Keys
IN_PROCESS = {"workers": 0, "quiet": True}
MARKUP = "</script><b>a,b"
CHROMIUM_FLAGS = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"


@pytest.fixture
def browser(tmp_path):
    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        pytest.skip("requires chromium and chromedriver on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    for flag in [*CHROMIUM_FLAGS.split(), "disable-sync", *["no-sandbox"] * (os.geteuid() == 0)]:
        options.add_argument(f"--{flag}")
    options.add_experimental_option("prefs", {"download.default_directory": str(tmp_path / "saved")})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


def press_keys(browser, *keys):
    webdriver.ActionChains(browser).send_keys(*keys).perform()


def get_text(browser, element_id):
    return browser.find_element("id", element_id).text


def save_table(browser, path):
    browser.find_element("id", "save").click()
    deadline = time.monotonic() + 60
    while not (path.exists() and path.stat().st_size) and time.monotonic() < deadline:
        time.sleep(0.05)
    return str(path)


@pytest.mark.usefixtures("skip_report")
def test_labels_survive_a_reload_and_the_saved_tables_train(browser, tmp_path):
    source, run_directory = tmp_path / "photos", tmp_path / "run"
    for index in range(16):
        save_image(source / f'="{index:02}<i>.png', cut_texture_tile(("brick", "grass")[index % 2], index))
    hopool.index(TINY_JOB, source, run_directory, **IN_PROCESS)
    ids = hopool.suggest(run_directory, 8, tmp_path / "labels.csv", **IN_PROCESS)["ids"]
    browser.get((tmp_path / "labels.html").as_uri())
    assert browser.find_element("id", "picture").get_property("naturalWidth") == 64
    class_keys = {}
    for image_id in ids[:7]:
        assert get_text(browser, "id") == image_id
        name = (MARKUP, "=grass")[int(image_id[2:4]) % 2]
        press_keys(browser, *class_keys.get(name, ["/", name, Keys.ENTER]))
        class_keys.setdefault(name, [str(len(class_keys) + 1)])
    press_keys(browser, "1", Keys.BACKSPACE)
    browser.refresh()
    assert get_text(browser, "count") == "Image 8 of 8; 7 labelled"
    tables = [save_table(browser, tmp_path / "saved/labels.csv")]
    run = run_tiny_job(source, run_directory, {"data.labels": tables})
    assert (sorted(run.classes), run.metrics["n_train"]) == ([MARKUP, "=grass"], 7)

    ids = hopool.suggest(run_directory, 2, tmp_path / "more.csv", **IN_PROCESS)["ids"]
    browser.get((tmp_path / "more.html").as_uri())
    assert get_text(browser, "guess") == f"Model's guess: {run.predict(source / ids[0])[0]}"
    press_keys(browser, Keys.ENTER)
    browser.find_element("id", "multi").click()
    press_keys(browser, "1", "2", Keys.ENTER)
    tables.append(save_table(browser, tmp_path / "saved/more.csv"))
    run = run_tiny_job(source, run_directory, {"data.labels": tables})
    assert (len(run.classes), run.metrics["n_train"], run.predictor.head.is_multi_label) == (2, 9, True)
    assert not [entry for entry in browser.get_log("browser") if entry["level"] == "SEVERE"]
