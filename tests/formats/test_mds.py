import os
import pickle
import sys

import numpy as np
import pytest
from support import (
    FIXTURES,
    copy_fixture,
    edit_index,
    flat,
    ids,
    order,
    run_python,
    streaming,
    token_corpus,
    tokens_of,
    write_mds,
    write_shards,
)

import feedline as fl

SPLITS = FIXTURES / "mds_merged_splits/data"


def test_batches_stack_numbers_and_list_the_rest():
    names = ["c_int", "c_float16", "nd_fixed", "c_str_float", "c_str", "c_bytes", "c_json", "c_png"]
    batch = fl.open(FIXTURES / "mds_encodings/data", columns=names).take([4, 0, 4])
    assert list(batch) == names
    assert [(batch[name].dtype, batch[name].shape) for name in names[:4]] == [
        (np.int64, (3,)),
        (np.float16, (3,)),
        (np.float32, (3, 2, 3)),
        (np.float64, (3,)),
    ]
    assert all(batch[name].flags.writeable for name in names[:4])
    assert all(type(batch[name]) is list for name in names[4:])


@pytest.mark.parametrize("encoding", ["ndarray", "ndarray:uint16"])
def test_vectors_with_every_width_of_header(kernels, tmp_path, encoding):
    lengths = [1, 255, 256, 65_535, 65_536, 3]
    write_mds(tmp_path, {"x": encoding}, [{"x": tokens_of(0, length)} for length in lengths])
    rows = fl.open(tmp_path).ragged().take(range(6))["x"]
    assert [row.tolist() for row in rows] == [tokens_of(0, length).tolist() for length in lengths]


def test_arrays_of_several_dimensions_are_stacked(tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (5, 4, 300, 3), np.uint8)
    write_mds(tmp_path, {"x": "ndarray:uint8"}, [{"x": image} for image in images])
    assert np.array_equal(fl.open(tmp_path).take([3, 1])["x"], images[[3, 1]])


def test_columns_that_differ_by_shard(kernels, tmp_path):
    columns = [
        {"id": "int", "x": "ndarray:uint16"},
        {"id": "int32", "x": "ndarray:int32", "score": "float32"},
    ]
    shards = [
        [{"id": 0, "x": np.array([1, 65_535], np.uint16)}],
        [{"id": i, "x": np.array([-i, i], np.int32), "score": np.float32(i / 2)} for i in (1, 2)],
    ]
    ds = fl.open(write_shards(tmp_path, shards, columns))
    assert ds.columns == ["id", "x", "score"]
    assert list(ds[0]) == ["id", "x"]
    batch = ds.take([2, 0, 1])
    assert batch["id"].tolist() == [2, 0, 1]
    assert batch["x"].tolist() == [[-2, 2], [1, 65_535], [-1, 1]]
    assert batch["score"] == [1.0, None, 0.5]
    assert ds.take([1, 2])["score"].dtype == np.float32
    assert fl.open(tmp_path, columns=["score"]).take([0, 1])["score"] == [None, 0.5]


def test_formats_that_differ_by_shard():
    ds = fl.open([FIXTURES / "mds_text_shards/data/tsv_gz", FIXTURES / "mds_compression/data/none"], columns=["id"])
    assert ds.take([12, 0, 25])["id"].tolist() == [0, -2, 13]


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_text_shards_keep_quotes_and_other_scripts_as_data(tmp_path, newline):
    texts = ['"quoted", and on', "", "żółw 🐢", " spaces ", "a\tb"]
    from_streaming = streaming().XSVWriter
    with from_streaming(out=str(tmp_path), columns={"text": "str"}, separator="<|>", newline=newline) as writer:
        for text in texts:
            writer.write({"text": text})
    assert fl.open(tmp_path).take(range(5))["text"] == texts


def test_other_columns_are_not_decoded(tmp_path):
    write_mds(tmp_path, {"id": "int", "image": "png", "obj": "pkl"}, [{"id": 7, "image": b"junk", "obj": b"junk"}])
    assert fl.open(tmp_path, columns="id")[0] == {"id": 7}
    with pytest.raises(fl.DataError, match="'image' of row 0 of .*shard.00000.mds: it does not decode"):
        fl.open(tmp_path, columns=["image"])[0]


def test_pickles_need_consent():
    with pytest.raises(fl.ConfigError, match="'obj'.*allow_pickle=True"):
        fl.open(FIXTURES / "mds_pickle/data")


def test_images_without_pillow_name_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    with pytest.raises(fl.ConfigError, match=r'pip install "pillow>='):
        fl.open(FIXTURES / "mds_encodings/data")[0]
    assert fl.open(FIXTURES / "mds_encodings/data", columns=["c_int"])[0] == {"c_int": -3000}


def test_ways_to_name_a_dataset(monkeypatch):
    train = order(fl.open(SPLITS, split="train", columns=["id"]))
    monkeypatch.chdir(SPLITS)
    parts = [f"train/part{number}" for number in range(3)]
    for path in ("train", "train/index.json", f"file://{SPLITS}/train", "train/part*", parts):
        ds = fl.open(path, columns=["id"], format="mds")
        with monkeypatch.context() as elsewhere:
            elsewhere.chdir("/")
            assert order(ds) == train


def test_a_folder_with_pattern_characters_in_its_name(tmp_path):
    assert len(fl.open(token_corpus(tmp_path / "v[1] ü", [3]))) == 3


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"split": None}, fl.DataError, "split= with one of 'train', 'val'"),
        ({"split": "test"}, fl.DataError, "test/index.json is missing.*'train', 'val'"),
        ({"columns": ["txt"]}, fl.ConfigError, "no column 'txt'.*'text'"),
        ({"columns": []}, fl.ConfigError, "empty"),
        ({"dtypes": {"input_ids": "int64"}}, fl.ConfigError, "stored as bytes"),
        ({"dtypes": {"text": "words"}}, fl.ConfigError, "numeric type"),
        ({"format": "tar"}, fl.ConfigError, "format must be"),
        ({"colums": ["id"]}, fl.ConfigError, "no option 'colums'"),
        ({"cache": 3}, fl.ConfigError, "cache must be"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        fl.open(SPLITS, **{"split": "train", **options})


def test_bad_paths(tmp_path):
    with pytest.raises(fl.DataError, match="nothing at .*absent"):
        fl.open(tmp_path / "absent*")
    with pytest.raises(fl.ConfigError, match="overlap"):
        fl.open(f"{SPLITS}/**/index.json")


def test_a_writer_given_no_rows(tmp_path):
    ds = fl.open(write_mds(tmp_path, {"id": "int"}, []))
    assert len(ds.shuffle()) == 0
    with pytest.raises(fl.ConfigError, match="no rows"):
        fl.Loader(ds, 1)


def test_an_index_saved_with_a_byte_order_mark_and_unknown_keys(tmp_path):
    folder = copy_fixture("mds_empty_shard/data", tmp_path)
    edit_index(folder, lambda index: index["shards"][1].update(note="kept by another tool"))
    (folder / "index.json").write_text((folder / "index.json").read_text().replace(", ", ",\r\n "), "utf-8-sig")
    assert order(fl.open(folder, columns=["id"])) == [0, 1, 2, 3]


def test_a_dataset_that_has_been_read_still_pickles():
    ds = fl.open(SPLITS, split="train").shuffle(2).pad()
    expected = order(ds)
    assert order(pickle.loads(pickle.dumps(ds))) == expected


def test_more_shards_than_may_be_open(kernels, budgets, tmp_path):
    ds = fl.open(token_corpus(tmp_path, [3] * 40)).shuffle()
    budgets(files=4)
    descriptors = len(os.listdir("/dev/fd"))
    batch = ds.take(range(120))
    assert sorted(batch["id"]) == list(range(120))
    assert batch["input_ids"].tolist() == [tokens_of(i).tolist() for i in batch["id"]]
    assert len(ds._stage.input.source._shards.block_cache.held) <= 4
    assert len(os.listdir("/dev/fd")) <= descriptors + 4


@pytest.mark.parametrize("compiled", [True, False])
def test_hundreds_of_shards_under_a_low_limit_on_open_files(tmp_path, compiled):
    write_mds(tmp_path, {"id": "int", "b": "bytes"}, [{"id": i, "b": bytes(300)} for i in range(300)], size_limit=600)
    code = f"""
        import resource, sys, warnings
        resource.setrlimit(resource.RLIMIT_NOFILE, (48, 48))
        if not {compiled}:
            sys.modules["feedline.native._compiled"] = None
            warnings.simplefilter("ignore")
        import feedline as fl
        print([batch["id"].tolist() for batch in fl.Loader(fl.open(sys.argv[1]).shuffle(), 100)])
    """
    assert len(list(tmp_path.iterdir())) > 300
    assert sorted(flat(run_python(code, tmp_path))) == list(range(300))


def test_thirteen_shards_cover_each_id_once(tmp_path):
    ds = fl.open(token_corpus(tmp_path, range(1, 14))).shuffle(window=4)
    assert sorted(flat(ids(fl.Loader(ds, 5)))) == list(range(91))


def test_a_large_index_is_parsed_once_and_only_the_shards_read_are_opened(tmp_path, monkeypatch):
    folder = token_corpus(tmp_path / "data", [5])
    edit_index(folder, lambda index: index.update(shards=index["shards"] * 30_000))
    expected = fl.open(folder).shuffle().take(range(50))["id"].tolist()
    with monkeypatch.context() as patched:
        patched.setattr("feedline.formats.mds.index.parse_index", None)
        ds = fl.open(folder)
        assert ds.shuffle().take(range(50))["id"].tolist() == expected
        assert len(ds._stage.source._shards.block_cache.held) <= 50
    edit_index(folder, lambda index: index["shards"].pop())
    assert len(fl.open(folder)) == 5 * 29_999
