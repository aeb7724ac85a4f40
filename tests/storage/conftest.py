import os

import pytest
from servers import ObjectServer, private_authority


@pytest.fixture
def serve(tmp_path_factory, monkeypatch, tune):
    """Returns a function that starts an ObjectServer. This machine's own cloud settings are out of sight."""
    home, servers = tmp_path_factory.mktemp("home"), []
    monkeypatch.setenv("AWS_CONFIG_FILE", str(home / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(home / "credentials"))
    monkeypatch.setenv("BOTO_CONFIG", os.devnull)
    monkeypatch.setenv("CLOUDSDK_CONFIG", str(home))
    tune(first_retry_wait=0.005)

    def start(*args, **options):
        servers.append(ObjectServer(*args, **options))
        return servers[-1]

    yield start
    for server in servers:
        server.stop()


@pytest.fixture(scope="session")
def authority(tmp_path_factory):
    return private_authority(tmp_path_factory.mktemp("authority"))
