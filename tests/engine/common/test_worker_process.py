"""The worker process, apart from what it runs."""

from contextlib import closing

import pytest

from stainline.engine.common.worker_process import WorkerLostError, WorkerProcess

MODULE = """
class Reply:
    def __reduce__(self):
        return int, ("unreadable",)

def make_reply(monitor):
    return Reply()
"""


@pytest.mark.timeout(30)
def test_an_unreadable_reply_ends_the_call(tmp_path, monkeypatch):
    (tmp_path / "unreadable_reply.py").write_text(MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    from unreadable_reply import make_reply

    with closing(WorkerProcess()) as worker, pytest.raises(WorkerLostError, match="cannot be read"):
        worker.call(make_reply, stall_timeout_s=None)
