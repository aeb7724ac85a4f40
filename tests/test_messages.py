"""What feedline prints quotes users' text, but cannot act on a terminal or give away a secret."""

from pathlib import Path

import pytest

import feedline as fl

NASTY = "a\x1b[2J\x9b\u202e\rb"
URLS = ["http://user:HUSH@127.0.0.1:1/a?sig=HUSH", "s3://key:HU/SH@bucket/a", "zip::https://HUSH@127.0.0.1:1/a"]


def is_harmless(text):
    return "a\\x1b[2J" in text and text.replace("\n", "").isprintable()


def test_a_printed_dataset(tmp_path):
    (tmp_path / f"{NASTY}.txt").write_text("line")
    named = fl.mix({NASTY: fl.range(3), "b": fl.range(3)})
    for ds in (fl.from_arrays({NASTY: [1]}), fl.open(tmp_path / f"{NASTY}.txt"), named):
        assert is_harmless(str(ds))
    assert "größe, 名前" in str(fl.from_arrays({"größe": [1], "名前": [2]}))


def test_errors_and_the_log(tmp_path, caplog):
    def fail_on_one(row):
        if row["id"] == 1:
            raise ValueError(NASTY)
        return row

    ds = fl.range(4).map(fail_on_one)
    for attempt in (lambda: fl.open(tmp_path / NASTY), lambda: ds[1]):
        with pytest.raises(fl.DataError) as caught:
            attempt()
        assert is_harmless(str(caught.value))
    list(fl.Loader(ds, 4, on_error="mask"))
    assert is_harmless(caplog.messages[0])


@pytest.mark.parametrize("url", URLS)
@pytest.mark.parametrize("as_path", [Path, lambda url: Path(url).absolute()])
def test_a_url_that_went_through_pathlib(tmp_path, monkeypatch, url, as_path):
    monkeypatch.chdir(tmp_path)
    for use in (fl.open, lambda path: fl.open(tmp_path, cache=path), lambda path: fl.write(fl.range(3), path)):
        with pytest.raises(fl.ConfigError, match="lost a slash") as caught:
            use(as_path(url))
        assert "HU" not in repr(caught.value)
    with pytest.raises(fl.FeedlineError) as caught:
        fl.from_config(as_path(url))
    assert "HU" not in repr(caught.value) and not list(tmp_path.iterdir())


def test_a_folder_may_be_named_like_a_scheme(tmp_path):
    (tmp_path / "s3:").mkdir()
    (tmp_path / "s3:" / "a.txt").write_text("line")
    assert len(fl.open(tmp_path / "s3:" / "a.txt")) == 1
