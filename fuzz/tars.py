"""Tar headers, and the indexes of Energon and wids. Where `tarfile` reads a shard too, the samples must agree."""

import io
import tarfile
from contextlib import suppress

from cases import FIXTURES, Case, files_in, opened, picked, rows_of, seeds_of

from feedline.formats.webdataset.tar import BadTar, Reader, samples

MEDIA = FIXTURES / "media"


def written(format, mode="w"):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode=mode, format=format) as tar:
        for name, data in [("a.cls", b"1"), ("a.json", b"{}"), (f"{'d' * 90}/{'é' * 20}.txt", b"text")]:
            member = tarfile.TarInfo(name)
            member.size, member.mtime = len(data), 1.5
            tar.addfile(member, io.BytesIO(data))
    return file.getvalue()


FORMATS = (tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT)
TARS = [*map(written, FORMATS), (MEDIA / "wds-names/odd-fields.tar").read_bytes()]
ENERGON = {name: (MEDIA / "wds-energon" / name).read_bytes() for name in ("shard-000002.tar", "shard-000002.tar.idx")}
UNDECODED = {"decode": False}
CASES = [
    *(Case({"0.tar": tar}, "0.tar", UNDECODED) for tar in TARS),
    Case({"0.tar.gz": written(tarfile.PAX_FORMAT, "w:gz")}, "0.tar.gz", UNDECODED),
    *(Case(ENERGON, victim, UNDECODED) for victim in ENERGON),
    Case(files_in(MEDIA / "wds-wids"), "shardindex.json", UNDECODED),
]


def seeds():
    return seeds_of(CASES)


def with_right_checksums(tar):
    """Mends each header's checksum, or next to no mutation would get past it."""
    blocks = [tar[start : start + 512] for start in range(0, len(tar), 512)]
    return b"".join(
        block[:148] + b"%06o\0 " % (sum(block) - sum(block[148:156]) + 256) + block[156:]
        if block[257:262] == b"ustar"
        else block
        for block in blocks
    )


def check(data):
    case = picked(CASES, data)
    if case.victim.endswith(".tar"):
        case.files[case.victim] = with_right_checksums(data[1:])
    with opened(case) as ds:
        rows_of(ds)
    if case.victim != "0.tar":
        return
    with suppress(BadTar, tarfile.TarError, ValueError, OverflowError):
        ours = {span for sample in samples(Reader.of_bytes(case.files["0.tar"])) for span in sample.spans.values()}
        with tarfile.open(fileobj=io.BytesIO(case.files["0.tar"]), mode="r:", ignore_zeros=True) as tar:
            assert ours <= {(member.offset_data, member.size) for member in tar}
