"""Hashing an input while it is scored."""

import shutil
import threading
from types import SimpleNamespace

from stainline.engine.inputs.discovery import resolve_source
from stainline.engine.results.writers import DetailsStore
from stainline.engine.scoring import job


def test_a_change_between_scoring_and_hashing_fails_the_input(tmp_path, scorer, slide, monkeypatch):
    path, is_scored = shutil.copy(slide, tmp_path / "a.svs"), threading.Event()
    compute_digests = job.compute_content_digests

    def score_and_signal(source, **options):
        result = scorer.score(source, **options)
        assert result.ok
        is_scored.set()
        return result

    def modify_and_hash(files):
        assert is_scored.wait(30), "scoring waited for the hash"
        path.write_bytes(path.read_bytes() + b"\0")
        return compute_digests(files)

    monkeypatch.setattr(job, "compute_content_digests", modify_and_hash)
    proxy = SimpleNamespace(info=scorer.info, score=score_and_signal)
    outcome = job.Job("score", resolve_source(path), DetailsStore(tmp_path / "out")).run(proxy)
    assert outcome.result.status == "failed" and "changed while" in outcome.result.reason
