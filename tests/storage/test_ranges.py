import os
import pickle

import numpy as np
import pytest

import feedline as fl
from feedline.storage.cache import find_cache
from feedline.storage.listing import file_at, files_under
from feedline.storage.paths import locate
from feedline.storage.ranges import ByteRanges

SIZE, RANGE = 4000, 1000


@pytest.fixture
def folder(tmp_path):
    for number, name in enumerate(["a.bin", "b/c.bin", "b/d.bin", "_SUCCESS", ".hidden/e.bin"]):
        (tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "data" / name).write_bytes(np.random.default_rng(number).bytes(SIZE))
    return tmp_path / "data"


def ranges_in(location, cache, fetch=None):
    files = files_under(location, cache)
    numbers = np.arange(len(files) * SIZE // RANGE)
    starts = numbers * RANGE % SIZE
    return ByteRanges(files, numbers * RANGE // SIZE, starts, starts + RANGE, numbers // 2, np.arange(7), cache, fetch)


@pytest.mark.parametrize("fetch", [None, "blocks", "ranges"])
@pytest.mark.parametrize("cached", [True, False])
@pytest.mark.parametrize("place", ["disk", "bucket", "fsspec"])
def test_spans_are_the_files_bytes(folder, bucket, budgets, place, cached, fetch):
    budgets(files=4, memory=3 * RANGE)
    cache = find_cache(None if cached else False)
    url = {
        "disk": lambda: folder,
        "bucket": lambda: bucket.upload(folder, "data"),
        "fsspec": lambda: f"local://{folder}",
    }
    (location,) = locate(url[place](), bucket.options if place == "bucket" else None, cache)
    ranges = pickle.loads(pickle.dumps(ranges_in(location, cache, fetch)))
    assert [file.name for file in ranges.files] == ["a.bin", "c.bin", "d.bin"]
    contents = b"".join((folder / name).read_bytes() for name in ["a.bin", "b/c.bin", "b/d.bin"])
    numbers, offsets, lengths = np.random.default_rng(0).integers(0, [[12], [900], [100]], (3, 50))
    expected = b"".join(contents[a : a + n] for a, n in zip(numbers * RANGE + offsets, lengths, strict=True))
    for read in (ranges.gather, ranges.peek):
        assert read(numbers, numbers * RANGE % SIZE + offsets, lengths).tobytes() == expected
    with pytest.raises(fl.DataError, match=r"row 7 of .*c\.bin.*impossible"):
        ranges.gather(np.array([4]), np.array([999]), np.array([2]), np.array([7]))


@pytest.mark.parametrize("place", ["disk", "bucket"])
def test_a_file_replaced_after_opening_is_not_read(folder, bucket, place):
    url, options = (folder, None) if place == "disk" else (bucket.upload(folder, "data"), bucket.options)
    ranges = ranges_in(locate(url, options, None)[0], find_cache())
    (folder / "a.bin").write_bytes(bytes(SIZE))
    os.utime(folder / "a.bin", (1, 1))
    bucket.upload(folder, "data")
    with pytest.raises(fl.DataError, match=r"a\.bin: it has changed since"):
        ranges.gather(np.array([0]), np.array([0]), np.array([RANGE]))


def test_patterns_match_the_same_files_in_a_bucket(folder, bucket):
    url = bucket.upload(folder, "data")
    for pattern, names in {
        "*.bin": ["a.bin"],
        "**/*.bin": ["a.bin", "b/c.bin", "b/d.bin"],
        "b/c*": ["b/c.bin"],
        "{b/{d..c},a}.bin": ["b/d.bin", "b/c.bin", "a.bin"],
        "{b/c,a}*.bin": ["b/c.bin", "a.bin"],
    }.items():
        for root, options in ((folder, None), (url, bucket.options)):
            assert [found.url for found in locate(f"{root}/{pattern}", options, None)] == [f"{root}/{n}" for n in names]
    (root,) = locate(url, bucket.options, None)
    assert (file_at(root / "a.bin", None).size, file_at(root / "b", None)) == (SIZE, None)


@pytest.mark.parametrize("place", ["disk", "bucket"])
def test_braces_name_every_file_unless_they_are_part_of_a_name(tmp_path, bucket, place):
    for number, name in enumerate(["s-08.csv", "s-09.csv", "s-10.csv", "{a,b}.csv", "{1..2}/c.csv"]):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"id\n{number}\n")
    root, options = (tmp_path, None) if place == "disk" else (bucket.upload(tmp_path, "data"), bucket.options)

    def ids(pattern):
        return [row["id"] for row in fl.open(f"{root}/{pattern}", storage_options=options)]

    assert [ids("s-{08..10}.csv"), ids("{a,b}.csv"), ids("{1..2}/*.csv")] == [[0, 1, 2], [3], [4]]
    with pytest.raises(fl.DataError, match="s-11.csv"):
        ids("s-{08..11}.csv")


def test_damage_met_in_a_later_round_names_its_own_row(folder, budgets):
    budgets(files=4)
    ranges = ranges_in(locate(folder, None, None)[0], None)
    numbers, starts, lengths = np.array([0, 4, 8]), np.zeros(3, np.int64), np.full(3, 10)
    ranges.gather(numbers, starts, lengths)
    os.truncate(folder / "b/d.bin", 0)
    for _ in range(2):  # while it is mapped, and then when it is opened again
        with pytest.raises(fl.DataError, match=r"row 30 of .*d\.bin.*has changed"):
            ranges.gather(numbers, starts, lengths, np.array([10, 20, 30]))


@pytest.mark.parametrize("place", ["disk", "bucket", "fsspec"])
@pytest.mark.parametrize("parent", ["x", "*"])
def test_a_pattern_matches_the_files_beside_matching_folders(tmp_path, bucket, place, parent):
    for name in ("x/part0/a.csv", "x/part1.csv", "x/part2/a.csv", "x/other.csv"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("id\n0\n")
    root, options = f"local://{tmp_path}" if place == "fsspec" else tmp_path, None
    if place == "bucket":
        root, options = bucket.upload(tmp_path, "data"), bucket.options
        for marker in ("x/", "x/part0", "x/part0_$folder$", "x/part2/"):
            bucket.put(f"data/{marker}", b"")
    found = locate(f"{root}/{parent}/part*", options, None)
    assert [location.url.rpartition("/x/")[2] for location in found] == ["part0", "part1.csv", "part2"]
    listings = [request.path for request in bucket.proxy.requests if "list-type" in request.path]
    assert all("delimiter" in path for path in listings)
