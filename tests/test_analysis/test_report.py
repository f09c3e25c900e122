import csv
import html
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest

from flashkm.analysis.report import measures
from flashkm.analysis.trajectory import load_trajectory
from flashkm.cli import main
from flashkm.model import save_model
from flashkm.problem import Fit
from flashkm.settings import Settings
from tests.test_analysis.support import blobs

NAMES = ["<script>document.title='run'</script>", "$x^2$ & {{ 7*7 }}", "年齢"]
ID = "</td><img src=x onerror=\"document.title='run'\">"

# Runs after the page's own script, and leaves what it saw in the page.
PROBE = """<script>
const all = selector => [...document.querySelectorAll(selector)];
const state = () => ({
  iteration: document.getElementById("iteration").value,
  colours: all("#rows circle").map(row => getComputedStyle(row).fill),
  centroids: all("#centroids g").map(centroid => centroid.style.transform),
});
const last = state(), slider = document.getElementById("slider");
slider.value = 0;
slider.dispatchEvent(new Event("input"));
const seen = {
  last, first: state(), title: document.title, text: document.body.innerText,
  features: all(".heat thead th").map(cell => cell.textContent),
  widths: all("svg").map(chart => chart.getBoundingClientRect().width),
  fetched: performance.getEntriesByType("resource").length + all("img, link, [src]").length,
  overflows: document.documentElement.scrollWidth > innerWidth,
};
document.body.textContent = "SEEN" + JSON.stringify(seen) + "SEEN";
</script>"""


def run(*words):
    return main([*map(str, words), "--quiet"])


def in_browser(page, folder):
    browser = next(
        filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None
    )
    assert browser, "this test needs Chromium on PATH"
    (folder / "probed.html").write_text(page.replace("</body>", PROBE + "</body>"), "utf-8")
    flags = ["--headless", "--no-first-run", "--window-size=1200,900", "--dump-dom"]
    flags += [
        f"--disable-{feature}"
        for feature in ("gpu", "quic", "background-networking", "component-update", "sync")
    ]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={folder / 'profile'}"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("--no-sandbox")  # Chromium does not start as root with it
    command = [browser, *flags, (folder / "probed.html").as_uri()]
    dump = subprocess.run(command, capture_output=True, check=True, timeout=120).stdout.decode()
    return json.loads(html.unescape(dump.split("SEEN")[1]))


def test_in_a_browser_text_stays_text_and_the_slider_moves(tmp_path):
    table, model = tmp_path / "a&b.csv", tmp_path / "model"
    with table.open("w", encoding="utf-8", newline="") as file:
        values = np.random.default_rng(0).normal(size=(200, 3)).tolist()
        csv.writer(file).writerows(
            [["id", *NAMES], *([f"{ID}{n}", *v] for n, v in enumerate(values))]
        )
    assert run("select-k", table, "-k", "2..4", "-o", model) == 0
    assert run("fit", table, "-k", 3, "--n-init", 3, "-o", model) == 0
    assert run("report", model, table) == 0
    page = (model / "report.html").read_text("utf-8")
    assert all(url.startswith("http://www.w3.org/") for url in re.findall(r"https?://\S+", page))
    assert str(tmp_path) not in page

    seen = in_browser(page, tmp_path)
    assert (seen["title"], seen["features"][2:]) == ("a&b.csv in 3 clusters", NAMES)
    for text in (ID, "No clear structure", "exact silhouette on all 200 rows", "Distances skipped"):
        assert text in seen["text"]
    assert len(seen["widths"]) == 8 and min(seen["widths"]) > 250
    assert not seen["fetched"] and not seen["overflows"]

    first, last, labels = seen["first"], seen["last"], np.load(model / "labels.npy")
    history = json.loads((model / "model.json").read_text())["history"]
    assert (first["iteration"], last["iteration"]) == ("1", str(len(history)))
    assert len(set(last["colours"])) == len(set(zip(last["colours"], labels, strict=True))) == 3
    assert first["colours"] != last["colours"] and first["centroids"] != last["centroids"]


def test_the_trajectory_is_the_best_starts(tmp_path):
    x = np.random.default_rng(1).normal(size=(300, 2))
    np.save(tmp_path / "x.npy", x)
    assert run("fit", tmp_path / "x.npy", "-k", 6, "--n-init", 5, "-o", tmp_path / "m") == 0
    centroids = np.load(tmp_path / "m/centroids.npy")
    frames = load_trajectory(tmp_path / "m", centroids)
    for line in json.loads((tmp_path / "m/model.json").read_text())["history"][1:]:
        distances = np.square(x[:, None] - frames[line["number"] - 1]).sum(axis=2)
        assert distances.min(axis=1).sum() == pytest.approx(line["inertia"])
    assert load_trajectory(tmp_path / "m", centroids + 1) == {}


def test_a_float32_fit_of_one_iteration(tmp_path):
    np.save(tmp_path / "x.npy", np.random.default_rng(1).random((300, 2), np.float32))
    assert run("fit", tmp_path / "x.npy", "-k", 3, "--max-iter", 1, "-o", tmp_path / "m") == 0
    assert run("report", tmp_path / "m", tmp_path / "x.npy") == 0
    assert "<svg" in (tmp_path / "m/report.html").read_text("utf-8")


def test_65536_clusters_make_a_small_page(tmp_path, monkeypatch):
    monkeypatch.setattr(measures, "_CHEAP_PASS", 0)  # as for a large input: use the saved labels
    monkeypatch.setattr(measures, "_SAMPLE_ROWS", 500)
    centroids = np.random.default_rng(0).random((2**16, 2), np.float32)
    labels, model = np.r_[np.arange(2**16), [7] * 464].astype(np.int32), tmp_path
    np.save(tmp_path / "x.npy", centroids[labels])
    np.save(model / "labels.npy", labels)
    made_up = Fit(centroids, labels, len(labels), 0.0, 2**16, [], True, "cpu", 0.0)
    save_model(model, made_up, Settings(2**16, 0), {"dim": 2})
    assert run("report", model, tmp_path / "x.npy") == 0
    page = (model / "report.html").read_text("utf-8")
    assert len(page) < 300_000
    assert "the 25 largest clusters, then the 5 smallest" in page
    assert "Cluster 7 holds 465 rows" in page
    assert "centroid-based silhouette on a sample of 500 of 66,000 rows" in page
    assert 'id="slider"' not in page


def test_other_data_gets_its_own_labels_and_no_sweep(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(measures, "_CHEAP_PASS", 0)
    x, other, model = tmp_path / "x.npy", tmp_path / "other.npy", tmp_path / "model"
    np.save(x, blobs(90, 1, 3)[0])
    np.save(other, np.load(x)[:1].repeat(90, axis=0))
    assert run("select-k", x, "-k", "2,3", "-o", model) == run("fit", x, "-k", 3, "-o", model) == 0
    assert run("report", model, other) == 0
    page = (model / "report.html").read_text("utf-8")
    assert "From 0 to 90 rows" in page and "Choosing K" not in page
    assert "sweep of other data" in capsys.readouterr().err
    assert run("report", model, other, "--sweep", model) == 1
    assert run("report", model, other, "-o", other) == 1
    assert np.load(other).shape == (90, 1)
