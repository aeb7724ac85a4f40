import re

from make_corpus import make_corpus
from support import ROOT

LINE = re.compile(r"^(\d+) steps: loss ([\d.]+), rows (.*)$", re.MULTILINE)


def test_the_tutorials_script_is_killed_on_two_ranks_and_resumes_on_three(launch, tmp_path, monkeypatch):
    page = (ROOT / "docs/tutorial.md").read_text()
    (script := tmp_path / "train.py").write_text(re.search(r"```py\n(.*?)```", page, re.DOTALL)[1])
    make_corpus(tmp_path / "data/web", 600)
    monkeypatch.setenv("KILL_AT", "30")
    killed = LINE.findall(launch(script, torchrun=2, fails=True).output)
    monkeypatch.delenv("KILL_AT")
    resumed = LINE.findall(launch(script, torchrun=3).output)

    assert [(step, rows) for step, _, rows in killed + resumed] == [
        (step, rows) for step, _, rows in LINE.findall(page)
    ]
    assert abs(float(killed[-1][1]) - float(resumed[0][1])) < 0.002
