import copy
import pickle

import datasets
import numpy as np
import pyarrow as pa
import pytest
from formats.token_writers import write_bare, write_megatron
from formats.writers import FORMATS, ids_in, parts_of

import feedline as fl

PIPELINES = {
    "full shuffles": lambda ds, number: ds.shuffle(number),
    "windows": lambda ds, number: ds.shuffle(window=2),
    "views": lambda ds, number: [ds, ds.select([4, 1]).shuffle(), ds.repeat(1.5).shuffle()][number],
}


def sources_in(folder, format):
    writer, sources = FORMATS[format], []
    for number, sizes in enumerate([[5, 9, 30], [3, 4, 1], [20] * 3]):
        (part := folder / str(number)).mkdir()
        writer.write(part, parts_of(sizes, 1000 * number))
        sources.append(fl.open(part, **dict(writer.options)))
    return sources


def read_apart(mixture):
    apart = fl.Dataset(copy.copy(mixture._stage))
    apart._stage.joint = None
    return apart


def check_together(sources, **options):
    together = fl.mix(sources, **{"weights": [1, 5, 1], "epoch_size": 100, **options})
    apart = read_apart(together)
    assert together._stage.joint.read(np.arange(3), np.zeros(3, int), np.zeros(3, int), together.columns)
    for ds in (together, pickle.loads(pickle.dumps(together))):
        for epoch, positions in enumerate([np.arange(100), np.arange(20), np.arange(100)[::-3], [7]]):
            assert ids_in(ds.take(positions, epoch)) == ids_in(apart.take(positions, epoch))


def as_lists(mixture):
    return [{name: np.asarray(value).tolist() for name, value in row.items()} for row in mixture]


@pytest.mark.parametrize("options", [{}, {"redraw": False}, {"weights": [(0, [1, 5, 1]), (130, [2, 0, 1])]}])
@pytest.mark.parametrize("pipeline", PIPELINES)
def test_reading_together_gives_what_reading_apart_does(tmp_path, pipeline, options):
    check_together(
        [PIPELINES[pipeline](ds, number) for number, ds in enumerate(sources_in(tmp_path, "mds"))], **options
    )


@pytest.mark.parametrize("format", ["arrow_stream", "arrow_file", "hf", "megatron", "npy", "bare_tokens"])
def test_other_formats_are_read_together_too(tmp_path, format):
    check_together([ds.shuffle(number) for number, ds in enumerate(sources_in(tmp_path, format))])


def test_arrow_sources_keep_their_own_dictionaries_and_column_order(tmp_path):
    for number, columns in enumerate([["tag", "id"], ["other", "id", "tag"], ["id", "tag"]]):
        tags = pa.array([f"{number} {row % 3}" for row in range(9)]).dictionary_encode()
        table = pa.table({"id": np.arange(9) + 10 * number, "tag": tags, "other": tags}).select(columns)
        with pa.ipc.new_stream(str(tmp_path / f"{number}.arrow"), table.schema) as writer:
            writer.write_table(table, max_chunksize=4)
    ds = fl.mix([fl.open(tmp_path / f"{number}.arrow", columns=["id", "tag"]).shuffle() for number in range(3)])
    batch = ds.take(range(27))
    assert ds._stage.joint and batch["tag"] == [f"{id // 10} {id % 10 % 3}" for id in batch["id"].tolist()]


def test_arrow_sources_whose_labels_differ_still_mix(tmp_path):
    for name in "ab":
        features = datasets.Features(label=datasets.ClassLabel(names=[name]))
        datasets.Dataset.from_dict({"label": [0]}, features).save_to_disk(tmp_path / name)
    assert fl.mix([fl.open(tmp_path / name) for name in "ab"]).take([0, 1])["label"].tolist() == [0, 0]


@pytest.mark.parametrize(
    ("first", "second", "is_joint"),
    [
        ({"seq_len": 4, "stride": 3, "tail": "keep"}, {"seq_len": 4, "stride": 3, "tail": "keep"}, True),
        ({"seq_len": 4, "masks": "mask.bin"}, {"seq_len": 4, "masks": "mask.bin"}, True),
        ({"seq_len": 5, "tail": "drop"}, {"seq_len": 5, "tail": "keep"}, False),
        ({"seq_len": 4}, {"seq_len": 4, "stride": 2}, False),
        ({"seq_len": 4}, {"seq_len": 4, "dtype": "int16"}, False),
        ({"eos_id": 3}, {"eos_id": 105}, False),
    ],
)
def test_token_files_are_cut_as_each_was_opened(tmp_path, monkeypatch, first, second, is_joint):
    monkeypatch.chdir(tmp_path)
    write_bare("mask.bin", np.arange(12) % 3 == 0, bool)
    files = write_bare("a.bin", range(12)), write_bare("b.bin", range(100, 112))
    sources = [
        fl.open(file, **{"dtype": "uint16", **options}) for file, options in zip(files, (first, second), strict=True)
    ]
    ds = fl.mix(sources)
    assert bool(ds._stage.joint) == is_joint and as_lists(ds) == as_lists(read_apart(ds))


def test_megatron_sequences_keep_their_lengths_and_modes(tmp_path):
    for number in (1, 2):
        write_megatron(tmp_path / f"s{number}", [np.full(n + number, n) for n in range(5)], modes=[number] * 5)
    ds = fl.mix([fl.open(tmp_path / f"s{number}").shuffle() for number in (1, 2)])
    assert ds._stage.joint and as_lists(ds) == as_lists(read_apart(ds))


@pytest.mark.parametrize(
    ("format", "file"), [("mds", "p1/shard.00000.mds"), ("arrow_file", "part-1.arrow"), ("npy", "part-1.npy")]
)
def test_a_fault_is_still_explained(tmp_path, format, file):
    ds = fl.mix([ds.shuffle() for ds in sources_in(tmp_path, format)])
    (tmp_path / "1" / file).unlink()
    with pytest.raises(fl.DataError, match=rf"row \d of .*1/{file}: the file is missing"):
        ds.take(range(len(ds)))
