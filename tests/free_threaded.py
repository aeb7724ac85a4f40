"""`make test-3.14` runs this on free-threaded Python, with the package installed and none of its extras."""

import sys
import sysconfig

from support import FIXTURES

import feedline as fl


def test_the_installed_package_reads_every_codec():
    assert sysconfig.get_config_var("Py_GIL_DISABLED") and fl.__file__.startswith(sys.prefix)
    assert fl.native.is_compiled()
    for codec in ("none", "br", "bz2", "gz", "snappy", "zstd"):
        ds = fl.open(FIXTURES / "mds_compression/data" / codec)
        shuffled = [row for batch in fl.Loader(ds.shuffle().pad(), 4) for row in batch["id"].tolist()]
        assert len(shuffled) == 14 and sorted(shuffled) == [row["id"] for row in ds] != shuffled
