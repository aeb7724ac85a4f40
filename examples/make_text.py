"""Writes Python's own library as raw text: .jsonl.gz files with the column `text`, one paragraph or so a row.

python examples/make_text.py FOLDER
"""

import argparse
import gzip
import json
import re
import sysconfig
from pathlib import Path

FILES = 24


def documents():
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        yield from filter(None, re.split(r"\n\n(?=\s*(?:def|class) )", path.read_text("utf-8", "replace")))


def make_text(folder):
    folder.mkdir(parents=True)
    lines = [json.dumps({"text": text}) + "\n" for text in documents()]
    for number in range(FILES):
        (folder / f"{number:02}.jsonl.gz").write_bytes(gzip.compress("".join(lines[number::FILES]).encode(), 1))


def as_bytes(row):
    """A tokenizer that needs no download: one token for each byte, and 256 to end a document."""
    return {"input_ids": [*row["text"].encode(), 256]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a folder that does not exist yet")
    folder = parser.parse_args().folder
    if folder.exists():
        parser.error(f"{folder} exists already")
    make_text(folder)
