"""Commands that share a worker process, because starting one costs more than most of them do."""

from contextlib import ExitStack, nullcontext
from functools import cache, partial
from unittest import mock

import pytest

from stainline.engine.scoring.scorer import Scorer


@pytest.fixture(scope="module")
def run_batch(run_cli):
    """Like `run_cli` for `score` and `extract`, but keep the worker until the module ends.

    Commands with the same bundle path and engine options share one real `Scorer`. A test that
    edits a loaded bundle, or that depends on how the worker starts or ends, uses `run_cli`.
    """
    with ExitStack() as scorers:

        @cache
        def get_scorer(bundle, config):
            return nullcontext(scorers.enter_context(Scorer(bundle, config)))

        def run(*arguments, exit_code=0):
            with mock.patch("stainline.engine.scoring.scorer.Scorer", get_scorer):
                return run_cli(*arguments, exit_code=exit_code)

        yield run


@pytest.fixture(scope="module")
def run_score(run_batch):
    """Run `score` on inputs that are too small for QC, with no tumour classifier in the bundle."""
    return partial(run_batch, "score", "--no-qc", "--tumour-confirmed")
