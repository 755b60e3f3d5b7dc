"""A scored batch with a case of every kind."""

import json
import shutil

import pytest

from stainline.benchmarks.synthetic.slides import write_slide

SLIDE_TABLE = """PATIENT,FILENAME,TUMOUR
low,low-a,yes
low,low-b,yes
low,low-control,no
mixed,mixed-a,yes
mixed,mixed-b,yes
gap,gap-a,yes
gap,gap-absent,yes
absent,absent-a,yes
broken,broken-a,yes
scan,scan-a,
"""


@pytest.fixture(scope="session")
def case_scores(tmp_path_factory, run_cli_in_process, bundle, cohort, scorer, scene):
    """Of the feature files, only `mixed-b` is above the threshold. `scan-a` is a slide."""
    root = tmp_path_factory.mktemp("cases")
    write_slide(root / "in/scan-a.svs", scene, mpp=0.499, grid_size=(5, 4))
    (root / "in/broken-a.svs").write_text("not a slide")
    paths = sorted(cohort.glob("features/*.h5"))
    scores = {path: scorer.score(path).probabilities["isMSIH_MSIH"] for path in paths}
    *low, high = sorted(paths, key=scores.get)
    names = ("low-a", "low-b", "mixed-a", "gap-a", "mixed-b")
    for name, path in zip(names, (*low[:4], high), strict=True):
        shutil.copy(path, root / f"in/{name}.h5")
    manifest_path = shutil.copytree(bundle, root / "bundle") / "manifest.json"
    manifest = json.loads(manifest_path.read_text())
    manifest["targets"][0]["threshold"] = (scores[low[3]] + scores[high]) / 2
    manifest_path.write_text(json.dumps(manifest))
    (root / "table.csv").write_text(SLIDE_TABLE)
    options = ["--slide-table", root / "table.csv", "--no-qc", "--precision", "fp32"]
    run_cli_in_process(
        "score", root / "bundle", root / "in", *options, "-o", root / "monday", exit_code=3
    )
    return root / "monday"
