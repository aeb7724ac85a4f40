import os
import signal
from pathlib import Path

import pytest
from servers import Bucket, Proxy, moto_server
from tuning import CONSTANTS

from feedline import native
from feedline.native import twin
from feedline.storage.blocks import file_budget, memory_budget

OUTSIDE_VARIABLES = (
    "RANK",
    "WORLD_SIZE",
    "SLURM_",
    "OMPI_",
    "PMI_",
    "PJRT_",
    "MV2_",
    "FEEDLINE_",
    "LOCAL_",
    "AWS_",
    "AZURE_",
    "GOOGLE_",
    "STORAGE_EMULATOR_",
)
DUMMY_KEYS = {
    "AWS_ACCESS_KEY_ID": "dummy-key",
    "AWS_SECRET_ACCESS_KEY": "dummy-secret",
    "AWS_EC2_METADATA_DISABLED": "true",
}

# Set on import, because the libraries read them when they are imported.
os.environ.update(
    HF_HUB_DISABLE_TELEMETRY="1", HF_UPDATE_DOWNLOAD_COUNTS="0", RAY_USAGE_STATS_ENABLED="0", DO_NOT_TRACK="1"
)

# A shell starts background jobs with SIGINT ignored. Children would inherit that, and outlive the tests' Ctrl-C.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    slow = set(Path(__file__).with_name("slow.txt").read_text().splitlines())
    for item in items:
        test = item.nodeid.removeprefix("tests/").partition("[")[0]
        if test in slow or test.partition("::")[0] in slow:
            item.add_marker("slow")


@pytest.fixture(autouse=True)
def isolated_environment(monkeypatch, tmp_path_factory):
    for name in list(os.environ):
        if name.startswith(OUTSIDE_VARIABLES):
            monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache-home")))
    # With keys at hand, no client goes looking for a metadata service.
    for name, value in DUMMY_KEYS.items():
        monkeypatch.setenv(name, value)


@pytest.fixture(params=["compiled", "twin"])
def kernels(request, monkeypatch):
    """Runs a test on the compiled module, and again on its twin."""
    assert native.is_compiled(), "the compiled module did not build"
    if request.param == "twin":
        monkeypatch.setattr(native, "kernels", twin)
    return request.param


@pytest.fixture
def budgets(monkeypatch):
    """Sets the process's limits on open files and on decompressed bytes."""

    def set_limits(files=None, memory=None):
        for budget, limit in ((file_budget(), files), (memory_budget(), memory)):
            if limit is not None:
                monkeypatch.setattr(budget, "limit", limit)

    return set_limits


@pytest.fixture(scope="session")
def moto():
    with moto_server() as endpoint:
        yield endpoint


@pytest.fixture
def bucket(moto):
    """An empty bucket in moto, behind a proxy that records requests and injects faults."""
    with Proxy(moto) as proxy:
        yield Bucket(proxy)


@pytest.fixture(params=["moto", "real"])
def any_bucket(request):
    """The same, and again in the real S3 server that .ci/run starts."""
    endpoint = request.getfixturevalue("moto") if request.param == "moto" else os.environ.get("REAL_S3_ENDPOINT")
    if not endpoint:
        pytest.skip("REAL_S3_ENDPOINT is not set")
    with Proxy(endpoint) as proxy:
        yield Bucket(proxy)


@pytest.fixture
def tune(monkeypatch):
    """Sets constants by their names in tuning.py, so that a few rows make many blocks and retries take no time."""

    def set_constants(**values):
        for name, value in values.items():
            monkeypatch.setattr(CONSTANTS[name], value)

    return set_constants
