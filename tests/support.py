"""Helpers that many tests share."""

import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
import textwrap
import time
from pathlib import Path
from unittest import mock

import numpy as np

import feedline as fl
from feedline.dataset.stored import Stored
from feedline.formats.memory import ArraySource
from feedline.order.layout import Layout

ROOT = Path(__file__).parent.parent
FIXTURES = ROOT / "tests" / "fixtures"


def streaming():
    """MosaicML Streaming, less the parts that need torchvision and transformers."""
    for name in ("multimodal", "text", "vision", "base.dataloader"):
        sys.modules.setdefault(f"streaming.{name}", mock.Mock())
    if "streaming" not in sys.modules and not importlib.util.find_spec("torch"):  # its writers never call torch
        for name in ("dataset", "local"):
            sys.modules[f"streaming.base.{name}"] = mock.Mock()
        stand_ins = dict.fromkeys(("torch", "torch.distributed", "torch.utils.data"), mock.Mock())
        sys.modules.update(stand_ins)
        importlib.import_module("streaming")
        for name in stand_ins:
            del sys.modules[name]
    import streaming

    return streaming


def write_mds(folder, columns, rows, **options):
    with streaming().MDSWriter(out=str(folder), columns=columns, **options) as writer:
        for row in rows:
            writer.write(row)
    return folder


def write_shards(folder, shards, columns=None, **options):
    """A merged dataset with one shard for each list of rows. `columns` may be a list, by shard."""
    columns = columns or {"id": "int", "input_ids": "ndarray:uint16"}
    entries = []
    for number, rows in enumerate(shards):
        part = write_mds(
            folder / f"p{number}", columns[number] if isinstance(columns, list) else columns, rows, **options
        )
        for entry in json.loads((part / "index.json").read_text())["shards"]:
            for file in filter(None, (entry["raw_data"], entry["zip_data"])):
                file["basename"] = f"p{number}/{file['basename']}"
            entries.append(entry)
    (folder / "index.json").write_text(json.dumps({"version": 2, "shards": entries}))
    return folder


def tokens_of(row_id, length=8):
    return ((np.arange(length) + row_id) % 60_000 + 1).astype(np.uint16)


def token_corpus(folder, sizes, first_id=0, **options):
    """Shards of these sizes, in which row i has id i and `tokens_of(i)`."""
    starts = np.cumsum([first_id, *sizes]).tolist()
    shards = [
        [{"id": i, "input_ids": tokens_of(i)} for i in range(start, start + size)]
        for start, size in zip(starts, sizes, strict=False)
    ]
    return write_shards(folder, shards, **options)


def even_corpus(folder, shards, rows=10, first_id=0, length=8, **options):
    """Like `token_corpus`, from one writer, which is quicker for many shards."""
    columns = {"id": "int", "input_ids": f"ndarray:uint16:{length}"}
    samples = ({"id": i, "input_ids": tokens_of(i, length)} for i in range(first_id, first_id + shards * rows))
    with streaming().MDSWriter(out=str(folder), columns=columns, size_limit=None, **options) as writer:
        for number, sample in enumerate(samples):
            if number and number % rows == 0:
                writer.flush_shard()
                writer._reset_cache()
            writer.write(sample)
    return folder


def checked_ids(batches):
    """The ids, once each row's tokens have been checked."""
    seen = []
    for batch in batches:
        length = batch["input_ids"].shape[1]
        assert np.array_equal(batch["input_ids"], [tokens_of(i, length) for i in batch["id"].tolist()])
        seen += batch["id"].tolist()
    return seen


def copy_fixture(name, folder):
    return Path(shutil.copytree(FIXTURES / name, folder / Path(name).name))


def edit_index(folder, change):
    index = json.loads((folder / "index.json").read_text())
    change(index)
    (folder / "index.json").write_text(json.dumps(index))


def patch_bytes(path, offset, data):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)


def snapshot(folder):
    return {path: path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*")}


def order(ds, epoch=0):
    return ds.take(np.arange(len(ds)), epoch)["id"].tolist()


def numbered(source, rows, block_size=None):
    """A dataset whose ids are source * 10^6 + row."""
    arrays = ArraySource({"id": source * 10**6 + np.arange(rows)})
    arrays.layout = Layout.even(rows, block_size)
    return fl.Dataset(Stored(arrays))


def rows_of(source, rows):
    return [i for i in rows if i // 10**6 == source]


def ids(batches):
    return [batch["id"].tolist() for batch in batches]


def flat(lists):
    return [item for items in lists for item in items]


def ranks(ds, world_size, *args, loader=fl.Loader, **options):
    return [loader(ds, *args, rank=rank, world_size=world_size, **options) for rank in range(world_size)]


def global_steps(loaders, count):
    """The real ids of the next steps, over all ranks and micro-batches."""
    steps = []
    for _ in range(count):
        batches = flat(next(loader.steps()) for loader in loaders)
        steps.append(flat(batch["id"][batch.get("_valid", slice(None))].tolist() for batch in batches))
    return steps


def through_json(state):
    return json.loads(json.dumps(state))


def start_python(code, *args, env=None, **options):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, args)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env={**os.environ, **(env or {})}, **pipes, **options)


def without_bars(text):
    """Progress bars appear after a second, so on a busy machine any work may have one."""
    bar, cleared = r"[\r\n][^\r\n]*(%\||\[\d\d:\d\d[<,])[^\r\n]*", r"[\r\n] +[\r\n]"
    return re.sub(rf"({bar})+({cleared}|\n)?", "", text)


def finish(process):
    """What a process printed last, as JSON. It must end well and complain of nothing."""
    try:
        out, err = process.communicate(timeout=180)
    finally:
        process.kill()
    assert (process.returncode, without_bars(err)) == (0, ""), err
    return json.loads(out.splitlines()[-1]) if out else None


def run_python(code, *args, **options):
    return finish(start_python(code, *args, **options))


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
