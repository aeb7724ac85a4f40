import sys
from types import SimpleNamespace

import feedline as fl


def test_stderr_may_be_a_logger_that_only_writes_and_flushes(tmp_path, monkeypatch):
    (tmp_path / "a.jsonl").write_text('{"id": 0}\n')
    monkeypatch.setattr(sys, "stderr", SimpleNamespace(write=len, flush=lambda: None))
    assert len(fl.open(tmp_path / "a.jsonl", cache=False)) == 1
