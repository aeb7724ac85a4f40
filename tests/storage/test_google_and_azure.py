"""Google Cloud Storage and Azure, against stand-ins and against the emulators that .ci/with-emulators starts."""

import base64
import datetime
import json
import os
import pickle
import urllib.request

import deltalake
import pyarrow as pa
import pytest
from servers import jsonl, objects_of, reply_of
from support import order

import feedline as fl

ROWS = list(range(30))
ACCOUNT, KEY = "tests", base64.b64encode(b"dummy-key").decode()


@pytest.fixture(params=["parquet", "lance", "delta"])
def objects(request, tmp_path):
    return objects_of(request.param, tmp_path / "data")


def read(url, options):
    return order(pickle.loads(pickle.dumps(fl.open(url, storage_options={"deadline": 20, **options}))))


def emulator(variable):
    return os.environ.get(variable) or pytest.skip(f"{variable} is not set")


# Google


@pytest.fixture
def federated(serve, tmp_path):
    """The file of a workload identity, whose token a stand-in exchanges for "exchanged"."""
    token = json.dumps({"access_token": "exchanged", "expires_in": 3600}).encode()
    exchange = serve({}, lambda request, reply: reply_of(200, token))
    (tmp_path / "subject").write_text("dummy-subject")
    identity = {
        "type": "external_account",
        "audience": "dummy-audience",
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "token_url": exchange.url,
        "credential_source": {"file": str(tmp_path / "subject")},
    }
    (tmp_path / "identity.json").write_text(json.dumps(identity))
    return tmp_path / "identity.json"


@pytest.mark.parametrize("given_as", ["variable", "path", "dict"])
def test_federated_credentials(serve, objects, federated, given_as, monkeypatch):
    server = serve(objects)
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(federated))
    token = {"variable": None, "path": federated, "dict": json.loads(federated.read_text())}[given_as]
    assert read("gs://b/data", {"endpoint": server.url, "token": token}) == ROWS
    assert {request.headers["authorization"] for request in server.requests} == {"Bearer exchanged"}


@pytest.mark.parametrize("version", [0, 3, None])
def test_each_version_of_a_delta_table_is_read_with_a_token(serve, federated, tmp_path, version, monkeypatch):
    for row in range(6):
        deltalake.write_deltalake(tmp_path / "data", pa.table({"id": [row]}), mode="append")
        if row in (1, 2, 4):
            deltalake.DeltaTable(tmp_path / "data").create_checkpoint()
    server = serve({str(path.relative_to(tmp_path)): path.read_bytes() for path in tmp_path.glob("data/**/*.*")})
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(federated))
    ds = fl.open("gs://b/data", version=version, storage_options={"endpoint": server.url})
    assert sorted(order(ds)) == list(range(6 if version is None else version + 1))


def test_the_options_of_gcsfs(serve, objects, federated, monkeypatch):
    server = serve(objects)
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(federated))
    options = {"endpoint_url": server.url, "token": "anon", "project": "ours", "requester_pays": True}
    assert read("gs://b/data", options) == ROWS
    sent = {(r.headers.get("authorization"), r.headers["x-goog-user-project"]) for r in server.requests}
    assert sent == {(None, "ours")}
    for wrong, remedy in (({"project": None}, "'project'"), ({"token": "browser"}, "google_default")):
        with pytest.raises(fl.ConfigError, match=remedy):
            read("gs://b/data", {**options, **wrong})


def test_no_google_credentials_are_an_error_that_names_anonymous(serve, tmp_path, monkeypatch):
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "absent.json"))  # it ends the search
    with pytest.raises(fl.ConfigError, match="No Google credentials.*'anonymous'"):
        read("gs://b/data", {"endpoint": serve({}).url})


def test_googles_emulator(objects, monkeypatch):
    endpoint, bucket = emulator("FAKE_GCS_ENDPOINT"), f"test{os.urandom(6).hex()}"
    urllib.request.urlopen(f"{endpoint}/storage/v1/b", json.dumps({"name": bucket}).encode()).close()
    for key, data in objects.items():
        url = f"{endpoint}/upload/storage/v1/b/{bucket}/o?uploadType=media&name={key}"
        urllib.request.urlopen(urllib.request.Request(url, data, {"Content-Type": "text/plain"})).close()
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", endpoint)
    assert read(f"gs://{bucket}/data", {"token": "anon"}) == ROWS


# Azure


class Container:
    def __init__(self, objects):
        from azure.storage import blob

        self.endpoint, self.name = f"{emulator('AZURITE_ENDPOINT')}/{ACCOUNT}", f"test{os.urandom(6).hex()}"
        self.url = f"az://{self.name}/data"
        self.connection_string = f"AccountName={ACCOUNT};AccountKey={KEY};BlobEndpoint={self.endpoint};"
        with blob.ContainerClient.from_connection_string(self.connection_string, self.name) as client:
            client.create_container()
            for key, data in objects.items():
                client.upload_blob(key, data)
        expiry = datetime.datetime.now(datetime.UTC) + datetime.timedelta(days=1)
        self.sas = blob.generate_container_sas(ACCOUNT, self.name, KEY, permission="rl", expiry=expiry)


def test_azurite_with_a_connection_string_or_a_signature(objects, monkeypatch):
    container = Container(objects)
    assert read(container.url, {"connection_string": container.connection_string}) == ROWS
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", base64.b64encode(b"another").decode())
    options = {"account_name": ACCOUNT, "endpoint": container.endpoint, "sas_token": container.sas}
    assert read(container.url, options) == ROWS


def test_azurite_with_patterns_a_variable_and_a_wrong_key(monkeypatch):
    container = Container({"data/a b+ü/1.jsonl": jsonl(ROWS[:10]), "data/c/2.jsonl": jsonl(ROWS[10:])})
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", container.connection_string)
    assert read(f"{container.url}/*/*.jsonl", {}) == read(f"abfs://{container.name}/data/[ac]*", {}) == ROWS
    wrong = base64.b64encode(b"wrong").decode()
    with pytest.raises(fl.DataError, match="403") as caught:
        read(container.url, {"connection_string": container.connection_string.replace(KEY, wrong)})
    assert wrong not in str(caught.value)


def test_no_azure_credentials_are_an_error_that_names_anonymous(serve):
    server, identity = serve({}), serve({})
    options = {"account_name": ACCOUNT, "endpoint": server.url, "msi_endpoint": identity.url}
    with pytest.raises(fl.DataError, match="gives credentials answered 404.*'anonymous'"):
        read("az://b/data", options)
    (gone := serve({})).stop()
    with pytest.raises(fl.ConfigError, match="No Azure credentials.*'anonymous'"):
        read("az://b/data", {**options, "msi_endpoint": gone.url})


@pytest.mark.parametrize(
    ("options", "remedy"),
    [({"credential": "secret"}, "'credential_provider'"), ({"connection_string": "AccountKey=a"}, "AccountName=")],
)
def test_other_options_of_adlfs_are_refused_with_the_name_to_use(serve, options, remedy):
    with pytest.raises(fl.ConfigError, match=remedy):
        read("az://b/data", {"endpoint": serve({}).url, **options})
