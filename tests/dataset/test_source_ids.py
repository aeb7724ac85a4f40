import json

import numpy as np
import pytest
from support import numbered, through_json

import feedline as fl

ONLINE = {"online": True, "rows": 40, "lanes": 1}


def documents(source, rows=40):
    """Every token of a document is its source's number, plus one."""
    return fl.from_arrays({"input_ids": [np.full(1 + (7 * row + source) % 9, source + 1) for row in range(rows)]})


def test_nested_mixtures_name_each_source_and_keep_a_concat_whole():
    web = fl.mix({"fr": numbered(2, 9).shuffle(), "en": numbered(1, 30)})
    ds = fl.mix({"web": web, "code": fl.concat([numbered(0, 5), numbered(0, 6)])}).shuffle().with_source_ids()
    assert ds.source_names == ["code", "web/en", "web/fr"] and ds.columns == ["id", "source_ids"]
    batches = list(fl.Loader(ds, 8).stream(3))
    assert all(np.array_equal(batch["source_ids"], batch["id"] // 10**6) for batch in batches)
    assert {int(row["source_ids"]) for row in ds} == {0, 1, 2}


@pytest.mark.parametrize("options", [{}, {"pad_to_multiple_of": 4}, {"method": "concatenate"}, ONLINE])
def test_each_token_of_a_pack_has_the_source_of_its_segment(options):
    ds = fl.concat([documents(0), documents(1), documents(2)]).pack(24, **options).with_source_ids()
    batches = list(fl.Loader(ds, 4))
    assert ds.source_names == ["arrays"] * 3
    assert all(np.array_equal(batch["source_ids"], batch["input_ids"] - 1) for batch in batches)
    assert any(len(set(row) - {-1}) > 1 for batch in batches for row in batch["source_ids"])


@pytest.mark.parametrize("workers", [0, 1])
def test_online_packs_of_files_in_a_mixture(tmp_path, workers):
    def opened(source):
        lines = (json.dumps({"input_ids": row["input_ids"].tolist()}) + "\n" for row in documents(source))
        (tmp_path / f"{source}.jsonl").write_text("".join(lines))
        return fl.open(tmp_path / f"{source}.jsonl")

    mixed = fl.mix({"a": opened(0).pack(24, **ONLINE), "b": opened(1).pack(24)})
    ds = fl.concat([mixed.resize(20), fl.concat([opened(2), opened(3)]).pack(24, **ONLINE)]).with_source_ids()
    assert ds.source_names[:2] == ["0/a", "0/b"] and [name[-7:] for name in ds.source_names[2:]] == [
        "2.jsonl",
        "3.jsonl",
    ]
    with fl.Loader(ds, 4, workers=workers) as loader:
        batches = list(loader)
    assert all(np.array_equal(batch["source_ids"], batch["input_ids"] - 1) for batch in batches)
    assert {number for batch in batches for number in batch["source_ids"].flat} == {-1, 0, 1, 2, 3}


@pytest.mark.parametrize("pads_first", [False, True])
def test_padding_has_no_source(pads_first):
    ds = fl.mix({"a": documents(0).pack(16), "b": documents(1).pack(24)})
    ds = ds.pad(32).with_source_ids() if pads_first else ds.with_source_ids().pad(32)
    assert all(np.array_equal(batch["source_ids"], batch["input_ids"] - 1) for batch in fl.Loader(ds, 4))


def test_each_row_of_a_bucket_has_its_own_source():
    ds = fl.concat([documents(0), documents(1)]).bucket("input_ids", budget=32).with_source_ids().pad()
    assert all(np.array_equal(batch["source_ids"], batch["input_ids"][:, 0] - 1) for batch in fl.Loader(ds, 1))


def test_it_can_be_added_to_a_run_that_resumes_or_is_remixed():
    sources = {"a": numbered(0, 20), "c": numbered(2, 20)}
    loader = fl.Loader(fl.mix(sources), 4)
    loader.seek(3)
    state, expected = through_json(loader.state_dict()), next(iter(loader))
    resumed = fl.Loader(fl.mix(sources).with_source_ids(), 4)
    resumed.load_state_dict(state)
    assert next(iter(resumed))["id"].tolist() == expected["id"].tolist()
    remixed = fl.Loader(fl.mix({**sources, "b": numbered(1, 20)}).with_source_ids(), 4)
    remixed.load_state_dict(state, remix=True)
    assert all(np.array_equal(batch["source_ids"], batch["id"] // 10**6) for batch in remixed)


def test_what_would_be_wrong_is_refused():
    with pytest.raises(fl.ConfigError, match="after mix, not before"):
        fl.mix({"a": numbered(0, 5).with_source_ids(), "b": numbered(1, 5).with_source_ids()})
    with pytest.raises(fl.ConfigError, match="has one already"):
        fl.from_arrays({"source_ids": [1]}).with_source_ids()[0]
    with pytest.raises(fl.ConfigError, match="needs the segment_ids"):
        documents(0).pack(16).map(lambda row: {"input_ids": row["input_ids"]}).with_source_ids()[0]


def test_a_kept_scan_measures_documents_with_their_own_source_ids(tmp_path):
    def tagged(row):
        return {"input_ids": [7] * (1 + int(row["source_ids"]))}

    ds = fl.concat([documents(0), documents(1)]).with_source_ids().map(tagged).pack(24, cache=tmp_path, cache_key="1")
    assert np.count_nonzero(ds.take(range(len(ds)))["input_ids"]) == 40 + 2 * 40
