"""A library that is too old is refused, with what to install, by whatever first needs it."""

import importlib
import sys

import pytest
from support import FIXTURES, run_python

import feedline as fl
from feedline._checks import check_version
from feedline._versions import LOWEST


def tokenize_with_an_object():
    from tokenizers import Tokenizer, models

    tokenizer = Tokenizer(models.WordLevel({"a": 0}, unk_token="a"))
    return fl.from_arrays({"text": ["a"]}).tokenize(tokenizer)[0]


def import_again(module):
    with pytest.MonkeyPatch.context() as patch:
        patch.delitem(sys.modules, module, raising=False)
        importlib.import_module(module)


USES = [
    ("pyarrow", "pyarrow", lambda: fl.open(FIXTURES / "parquet_row_groups/data")),
    ("pyarrow", "pyarrow", lambda: fl.open(FIXTURES / "hf_dataset/data/three_shards")),
    ("pyarrow", "pyarrow", lambda: fl.open(FIXTURES / "lance_versions/data.lance")),
    ("lance", "pylance", lambda: fl.open(FIXTURES / "lance_versions/data.lance")[0]),
    ("lance", "pylance", lambda: import_again("feedline.compat.lance")),
    ("grain", "grain", lambda: import_again("feedline.compat.grain")),
    ("PIL.Image", "pillow", lambda: fl.open(FIXTURES / "mds_encodings/data")[0]),
    ("fsspec", "fsspec", lambda: fl.open("memory://data")),
    ("jax", "jax", lambda: fl.Loader(fl.range(4), 2, output="jax")),
    ("tokenizers", "tokenizers", tokenize_with_an_object),
    ("huggingface_hub", "huggingface-hub", lambda: fl.from_arrays({"text": ["a"]}).tokenize("openai-community/gpt2")),
]


@pytest.mark.parametrize(("module", "library", "use"), USES)
def test_an_old_library_is_refused(monkeypatch, module, library, use):
    importlib.import_module(module)
    monkeypatch.setattr(sys.modules[module.partition(".")[0]], "__version__", "0.0.1", raising=False)
    with pytest.raises(fl.ConfigError, match=f'0.0.1 is installed. Run: pip install "{library}>={LOWEST[library]}"'):
        use()


def test_versions_are_compared_as_numbers(monkeypatch):
    monkeypatch.setitem(LOWEST, "numpy", "2.10.1")
    for version in ("2.10.1", "2.10.1rc1", "2.10.1+cpu", "2.11.dev0", "10", "0.0.0", "unknown"):
        monkeypatch.setattr("numpy.__version__", version)
        check_version("numpy", "This")
    for version in ("2.10", "2.9.9", "2.10.0.post7", "1.99"):
        monkeypatch.setattr("numpy.__version__", version)
        with pytest.raises(ImportError, match="This needs numpy 2.10.1 or later"):
            check_version("numpy", "This")


def test_a_library_that_does_not_tell_its_version_is_looked_up(monkeypatch):
    monkeypatch.setitem(LOWEST, "array-record", "999")
    with pytest.raises(fl.ConfigError, match="needs array-record 999 or later"):
        fl.open(FIXTURES / "array_record/data/group1.array_record")


def test_checking_a_version_imports_nothing():
    code = """
        import json, sys, pyarrow
        from feedline._checks import require
        before = set(sys.modules)
        require("pyarrow", "arrow", "This")
        print(json.dumps(sorted(set(sys.modules) - before)))
    """
    assert run_python(code) == []
