import json
from typing import NamedTuple

import pytest
from support import even_corpus, without_bars

from feedline.cli import main


class Result(NamedTuple):
    code: int
    out: str
    err: str


class Command:
    """`feedline ...`, in this process."""

    def __init__(self, capsys):
        self._capsys = capsys

    def __call__(self, *args):
        self._capsys.readouterr()
        code = main(list(map(str, args)))
        out, err = self._capsys.readouterr()
        return Result(code, out, without_bars(err))

    def text(self, *args, code=0):
        result = self(*args)
        assert result.code == code, result
        return result.out

    def json(self, *args, code=0):
        return json.loads(self.text(*args, "--json", code=code), parse_constant=pytest.fail)

    def refusal(self, *args, code=2):
        result = self(*args)
        assert (result.code, result.out) == (code, ""), result
        return result.err


@pytest.fixture
def cli(capsys):
    return Command(capsys)


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """40 shards of 25 rows, in which row i has id i. Tests leave it as it is."""
    return even_corpus(tmp_path_factory.mktemp("corpus"), 40, 25)


@pytest.fixture
def config(tmp_path):
    def write(dataset, **rest):
        (tmp_path / "config.yaml").write_text(json.dumps({"dataset": dataset, **rest}, default=str))
        return tmp_path / "config.yaml"

    return write
