"""S3, and the servers that speak its protocol.

botocore finds the region, the endpoint, the credentials and the CA bundle, as it does for the AWS command line. obstore
makes the requests, without the GIL, except those that meet a key or a header which it cannot parse.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
import threading
from collections.abc import Iterator, Mapping
from http.client import responses
from pathlib import Path
from typing import Any, ClassVar
from urllib.parse import urlsplit

from feedline._checks import require
from feedline._locks import ProcessLock
from feedline.errors import ConfigError
from feedline.storage.faults import Denied, FileFault, Unreachable, Unsupported, WrongRegion
from feedline.storage.processes import Environment, fork_safe
from feedline.storage.stores.base import CHUNK, Span, Stat, key_of_path, path_of_key
from feedline.storage.stores.cloud import (
    CloudStore,
    fault_of_status,
    in_milliseconds,
    is_on,
    pop_section,
    stat_of,
    unset,
)
from feedline.storage.stores.credentials import LibraryProvider, NoCredentialsError, Provider
from feedline.storage.stores.remote import scrubbed

_KEYS = ("access_key_id", "secret_access_key")
_OBSTORE_CREDENTIALS = (  # the settings with which obstore fetches credentials by itself
    *("web_identity_token_file", "metadata_endpoint"),
    *("container_credentials_relative_uri", "container_credentials_full_uri"),
)
_AMAZON = re.compile(r"https://s3[.-]([\w-]+\.)*amazonaws\.com(\.cn)?")
_CONFIG_KWARGS = (  # the last two tune botocore's own connections, and change no result
    *("region_name", "signature_version", "s3", "proxies", "connect_timeout", "read_timeout"),
    *("use_fips_endpoint", "use_dualstack_endpoint", "max_pool_connections", "retries"),
)

_botocore_lock = ProcessLock()  # its sessions are not safe on several threads
_this_thread = threading.local()


class S3Store(CloudStore):
    """A bucket. `_config` has an endpoint only if that is not Amazon's, which follows from `_region`."""

    kind = "s3"
    aliases: ClassVar = {
        "key": "access_key_id",
        "secret": "secret_access_key",
        "token": "session_token",
        "region_name": "region",
        "profile_name": "profile",
        "requester_pays": "request_payer",
        "endpoint_url_s3": "endpoint",
    }
    refused: ClassVar = {
        "session": "'profile' or 'credential_provider'",
        "config": "'config_kwargs'",
        "use_ssl": "an 'endpoint' that begins with http:// or https://",
        "s3_additional_kwargs": "'requester_pays', or obstore's settings for encryption",
        "username": "'key'",
        "password": "'secret'",
    }
    credential_names: ClassVar = {"token": "session_token"}

    def _resolve(self, provider: Provider | None) -> Provider | None:
        require("botocore.session", "s3", "Reading s3:// URLs")
        config = self._config
        self._profile, self._config_kwargs = config.pop("profile", None), pop_section(config, "config_kwargs")
        self._apply_config_kwargs()
        # botocore reads only AWS_DEFAULT_REGION, and the command line puts AWS_REGION first.
        region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
        config |= {**getattr(provider, "config", {}), **({"region": region} if region else {}), **config}
        ca_bundle = self._locate(config.pop("region", None) or config.pop("default_region", None))
        config.setdefault("verify", ca_bundle or True)
        if not _AMAZON.fullmatch(self._endpoint):
            config["endpoint"] = self._endpoint
        if (_KEYS[0] in config) != (_KEYS[1] in config):
            raise ConfigError("storage_options needs both 'access_key_id' and 'secret_access_key', or neither.")
        has_own = bool(provider) or any(name in config for name in (*_KEYS, *_OBSTORE_CREDENTIALS))
        is_unsigned = not (has_own or self._profile) and is_on(os.environ.get("AWS_SKIP_SIGNATURE"))
        config["skip_signature"] = is_on(config.get("skip_signature", is_unsigned))
        if config["skip_signature"]:
            return None
        return provider if has_own else AwsCredentials(self._profile)

    def _apply_config_kwargs(self) -> None:
        """Turns the arguments of botocore's Config, as s3fs takes them, into our settings."""
        import botocore

        given = self._config_kwargs
        if unknown := [name for name in given if name not in _CONFIG_KWARGS]:
            raise ConfigError(f"config_kwargs cannot hold {unknown[0]!r}. Use 'client_options' to set up the client.")
        if (signature := given.pop("signature_version", "s3v4")) is botocore.UNSIGNED:
            self._config.setdefault("skip_signature", True)
        elif signature not in ("s3v4", "v4"):
            raise ConfigError("The only signature_version is 's3v4'. Use 'anonymous' for unsigned requests.")
        if region := given.pop("region_name", None):
            self._config.setdefault("region", region)
        if proxies := given.get("proxies"):
            self._client["proxy_url"] = proxies.get("https") or proxies.get("http")
        self._client |= {name: in_milliseconds(given[name]) for name in self._client.keys() & given if given[name]}

    def _locate(self, region: str | None) -> str | None:
        """Has botocore find the region and the endpoint, with what the user passed first. Returns its CA bundle."""
        import botocore.exceptions

        config = self._config
        try:
            with _botocore_lock:
                session = _session(self._profile)
                region = region or session.get_config_variable("region") or "us-east-1"
                found = _resolved(session, region, config.get("endpoint"), json.dumps(self._config_kwargs))
                ca_bundle: str | None = session.get_config_variable("ca_bundle")
        except (botocore.exceptions.BotoCoreError, ValueError, TypeError) as error:
            raise ConfigError(f"The AWS configuration cannot be used: {scrubbed(str(error))}.") from None
        endpoint = found.endpoint_url.rstrip("/")
        is_amazon = bool(_AMAZON.fullmatch(endpoint))
        if is_amazon and "endpoint" not in config and os.environ.get("AWS_ENDPOINT"):  # obstore's name for it
            endpoint, is_amazon = os.environ["AWS_ENDPOINT"], False
        # With obstore's own setting, an endpoint that the user gives has the bucket in its name already.
        asked = is_on(config.get("virtual_hosted_style_request"))
        style = (found.config.s3 or {}).get("addressing_style")
        self._adds_bucket = is_amazon if asked else style == "virtual" or (is_amazon and "fips" in endpoint)
        self._endpoint = endpoint
        self._region = "us-east-1" if found.region_name == "aws-global" else found.region_name
        return ca_bundle

    def _settings(self, credentials: dict[str, str]) -> str:
        _this_thread.region = self._region
        found: dict[str, Any] = {"region": self._region, "endpoint": self._endpoint}
        if self._adds_bucket:
            endpoint = self._endpoint.replace("://", f"://{urlsplit(self._root).netloc}.", 1)
            found |= {"endpoint": endpoint, "virtual_hosted_style_request": True}
        if is_on(self._config.get("s3_express")) and "endpoint" not in self._config:
            del found["endpoint"]  # it follows from the bucket's zone
        return super()._settings({**found, **credentials})

    def _overruled(self, config: Mapping[str, Any]) -> Environment:
        names = []
        if os.environ.get("AWS_ENDPOINT_URL_S3", "").rstrip("/") != config.get("endpoint"):
            names += ["AWS_ENDPOINT_URL_S3"]
        if _KEYS[0] in config and "session_token" not in config:
            names += ["AWS_SESSION_TOKEN", "AWS_TOKEN"]
        if any(name in config for name in _OBSTORE_CREDENTIALS):
            names += ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"]
        return unset(*names)

    def _call(self, request: str, path: str, *args: Any) -> Iterator[Any]:
        if path.isprintable():
            with contextlib.suppress(Unsupported):  # obstore has met a key or a header that it cannot parse
                yield from super()._call(request, path, *args)
                return
        yield from self._call_botocore(request, path, *args)

    def _call_botocore(self, request: str, path: str, *args: Any) -> Iterator[Any]:
        setup = self.current_settings(), self._endpoint, self._profile, self._ca_bundle, self._timeout
        return fork_safe("obstore", self.url(path), _call_botocore, setup, self.url(path), request, path, *args)

    def _mend(self, refusal: Denied) -> bool:
        if isinstance(refusal, WrongRegion):
            used = getattr(_this_thread, "region", None)
            if used == self._region:
                (region,) = self._call_botocore("region", "")
                if region and region != used:
                    self._locate(region)
            if used != self._region:
                return True
        return super()._mend(refusal)


class AwsCredentials(LibraryProvider):
    """Provides what the AWS command line would use: keys, SSO, a role, a process, or the machine's own identity."""

    def __init__(self, profile: str | None) -> None:
        self._profile = profile
        self._found: Any = None
        self._pid = 0

    def reload(self) -> None:
        self._found = None
        _session_for.cache_clear()

    def __call__(self) -> dict[str, Any]:
        if self._found is None or self._pid != os.getpid():
            with _botocore_lock:
                self._found, self._pid = _session(self._profile).get_credentials(), os.getpid()
        if self._found is None:
            raise NoCredentialsError.of("AWS", "Run `aws configure`, or pass keys or a profile in storage_options.")
        keys = self._found.get_frozen_credentials()
        return {"access_key_id": keys.access_key, "secret_access_key": keys.secret_key, "token": keys.token}

    def describe(self, error: Exception) -> str:
        from botocore import exceptions

        if isinstance(error, exceptions.ClientError):
            return f"{error.response.get('Error', {}).get('Code')} from {error.operation_name}"
        if isinstance(error, exceptions.SSOError | exceptions.TokenRetrievalError):
            return f"{type(error).__name__}, so run `aws sso login`"
        return super().describe(error)

    def __reduce__(self) -> tuple[Any, ...]:
        return AwsCredentials, (self._profile,)


def _session(profile: str | None) -> Any:
    """Returns botocore's session for the present configuration. Stores share it, so a thousand URLs need one login."""
    variables = sorted(item for item in os.environ.items() if item[0].startswith("AWS_"))
    files = []
    for variable, usual in (("AWS_CONFIG_FILE", "config"), ("AWS_SHARED_CREDENTIALS_FILE", "credentials")):
        with contextlib.suppress(OSError):
            files.append(Path(os.environ.get(variable, f"~/.aws/{usual}")).expanduser().read_bytes())
    return _session_for(profile, repr([os.getpid(), variables, files]))


@functools.lru_cache(16)
def _session_for(profile: str | None, configuration: str) -> Any:
    import botocore.session

    session = botocore.session.Session(profile=profile)
    session.register_component("data_loader", _data_loader())
    return session


@functools.lru_cache(64)
def _resolved(session: Any, region: str | None, endpoint: str | None, config_kwargs: str) -> Any:
    """Returns the region, the endpoint and the settings that a client of botocore's would have."""
    import botocore.config

    unsigned = botocore.config.Config(signature_version=botocore.UNSIGNED, **json.loads(config_kwargs))
    return session.create_client("s3", region, endpoint_url=endpoint, config=unsigned).meta


@functools.cache
def _data_loader() -> Any:
    """Returns the reader of botocore's own large files, which sessions share so that those are parsed once."""
    import botocore.loaders

    return botocore.loaders.create_loader()


# The requests that botocore makes. Their replies are those of obstore's.

_Setup = tuple[str, str, str | None, str | None, float]  # the arguments of `_BotocoreBucket`


def _call_botocore(setup: _Setup, shown: str, request: str, path: str, *args: Any) -> Iterator[Any]:
    """Makes a request of `_BotocoreBucket`, and yields its replies. Errors become faults that name `shown`."""
    from botocore import exceptions

    fault: FileFault
    try:
        yield from getattr(_bucket(setup), request)(key_of_path(path), *args)
        return
    except exceptions.ClientError as error:
        status, code = error.response["ResponseMetadata"]["HTTPStatusCode"], error.response["Error"].get("Code", "")
        fault = fault_of_status(shown, status, responses.get(status, ""), code if code.isalpha() else "")
    except (exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError):
        fault = Unreachable(shown, "the connection failed, stalled or was cut off")
    except exceptions.BotoCoreError as error:
        fault = Denied(shown, f"botocore failed with {type(error).__name__}")
    raise fault  # out here it has no context: botocore's own error quotes response bodies


@functools.lru_cache(16)
def _bucket(setup: _Setup) -> _BotocoreBucket:
    with _botocore_lock:
        return _BotocoreBucket(*setup)


class _BotocoreBucket:
    """A bucket as botocore reaches it, with the same settings as obstore."""

    def __init__(self, settings: str, endpoint: str, profile: str | None, ca_bundle: str | None, timeout: float):
        import botocore.config

        _, root, config, client = json.loads(settings)
        has_bucket = is_on(config.get("virtual_hosted_style_request"))
        name = urlsplit(root).netloc
        options = botocore.config.Config(
            signature_version="s3v4" if _KEYS[0] in config and not config["skip_signature"] else botocore.UNSIGNED,
            s3={"addressing_style": "virtual" if has_bucket else "path"},
            proxies=dict.fromkeys(("http", "https"), client["proxy_url"]) if "proxy_url" in client else None,
            retries={"total_max_attempts": 1},
            connect_timeout=timeout,
            read_timeout=timeout,
        )
        self._client = _session(profile).create_client(
            "s3",
            config["region"],
            endpoint_url=endpoint.replace(f"://{name}.", "://", has_bucket),
            verify=False if is_on(client.get("allow_invalid_certificates")) else ca_bundle,
            config=options,
            **{f"aws_{key}": config.get(key) for key in (*_KEYS, "session_token")},
        )
        is_paid = is_on(config.get("request_payer")) or str(config.get("request_payer")).lower() == "requester"
        self._arguments = {"Bucket": name, **({"RequestPayer": "requester"} if is_paid else {})}
        self._region: str | None = None
        self._client.meta.events.register("response-received.s3", self._note_region)

    def _note_region(self, parsed_response: Any, **_: Any) -> None:
        reply = parsed_response or {}
        named = reply.get("ResponseMetadata", {}).get("HTTPHeaders", {}).get("x-amz-bucket-region")
        self._region = named or reply.get("Error", {}).get("Region") or self._region

    def region(self, key: str) -> Iterator[str | None]:
        """Yields the bucket's region, which S3 tells even to those who may not list it."""
        from botocore.exceptions import BotoCoreError, ClientError

        with contextlib.suppress(BotoCoreError, ClientError):
            self._client.list_objects_v2(MaxKeys=1, **self._arguments)
        yield self._region

    def head(self, key: str) -> Iterator[Stat]:
        reply = self._client.head_object(Key=key, **self._arguments)
        yield _stat(reply["ContentLength"], reply)

    def get(self, key: str, span: Span | None, chunk_size: int) -> Iterator[Stat | bytes]:
        wanted = {"Range": f"bytes={span[0]}-{span[1] - 1}"} if span else {}
        reply = self._client.get_object(Key=key, **wanted, **self._arguments)
        with contextlib.closing(reply["Body"]) as body:
            yield _stat(int(reply["ContentRange"].rpartition("/")[2]) if span else reply["ContentLength"], reply)
            yield from body.iter_chunks(CHUNK)

    def children(self, key: str) -> Iterator[tuple[list[str], list[str]]]:
        pages = self._list(key, Delimiter="/")
        folders = [path_of_key(each["Prefix"]) for page in pages for each in page.get("CommonPrefixes", ())]
        yield folders, [path_of_key(each["Key"]) for page in pages for each in page.get("Contents", ())]

    def files(self, key: str) -> Iterator[list[tuple[Any, ...]]]:
        found = (each for page in self._list(key) for each in page.get("Contents", ()))
        yield [(path_of_key(each["Key"]), *_stat(each["Size"], each)) for each in found if each["Key"][-1] != "/"]

    def _list(self, key: str, **options: str) -> list[Any]:
        pages = self._client.get_paginator("list_objects_v2")
        return list(pages.paginate(Prefix=f"{key}/" if key else "", **options, **self._arguments))


def _stat(size: int, reply: Mapping[str, Any]) -> Stat:
    return stat_of(size, reply.get("ETag"), reply["LastModified"].timestamp() if "LastModified" in reply else 0.0)
