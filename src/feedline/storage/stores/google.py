"""Google Cloud Storage. Google's own library finds the credentials, and obstore makes the requests."""

import json
import os
from collections.abc import Mapping
from datetime import UTC
from typing import Any, ClassVar

from feedline._checks import require
from feedline.errors import ConfigError
from feedline.storage.stores.cloud import CloudStore, is_on
from feedline.storage.stores.credentials import LibraryProvider, NoCredentialsError, Provider

_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]  # exchanging a federated token needs this one
_OBSTORE_CREDENTIALS = ("service_account", "service_account_path", "service_account_key", "bearer_token")


class GoogleStore(CloudStore):
    """A bucket. It takes `token`, `project` and `requester_pays` as gcsfs does."""

    kind = "gs"
    aliases: ClassVar = {"application_credentials": "token"}
    refused: ClassVar = {"credentials": "'token'", "session_kwargs": "'client_options'"}
    credential_names: ClassVar = {"token": "bearer_token"}

    def _resolve(self, provider: Provider | None) -> Provider | None:
        config = self._config
        emulator = os.environ.get("STORAGE_EMULATOR_HOST")
        if endpoint := config.pop("endpoint", None) or config.get("base_url") or emulator:
            config["base_url"] = (endpoint if "://" in endpoint else f"http://{endpoint}").rstrip("/")
        project, payer = config.pop("project", None), config.pop("requester_pays", False)
        if payer:
            if not (billed := project if payer is True else payer):
                raise ConfigError("requester_pays needs the project to bill. Pass it as 'project'.")
            self._client["default_headers"] = {"x-goog-user-project": billed}
        token = config.pop("token", None)
        config["skip_signature"] = is_on(config.get("skip_signature", os.environ.get("GOOGLE_SKIP_SIGNATURE")))
        if token == "anon" or config["skip_signature"]:
            config["skip_signature"] = True
            return None
        if token in ("cache", "browser"):
            raise ConfigError(f"token={token!r} is gcsfs's own login. Use token='google_default', after gcloud's.")
        in_environment = token is None and any(f"GOOGLE_{name.upper()}" in os.environ for name in _OBSTORE_CREDENTIALS)
        if provider or in_environment or any(name in config for name in _OBSTORE_CREDENTIALS):
            return provider
        if isinstance(token, str) and token.startswith("ya29."):  # an access token
            config["bearer_token"] = token
            return None
        return GoogleCredentials(token)

    def _settings(self, credentials: dict[str, str]) -> str:
        # Without a token obstore would read the default credentials, and fail on kinds that it does not know.
        has_none = not credentials and not any(name in self._config for name in _OBSTORE_CREDENTIALS)
        needs_none = self._credentials is not None or self._config["skip_signature"]
        return super()._settings({"bearer_token": "unused"} if has_none and needs_none else credentials)


class GoogleCredentials(LibraryProvider):
    """Provides tokens for any credentials that google-auth knows, federated and impersonated ones included.

    `source` is a file's path, its contents as a dict, a credentials object, "cloud", or None for the default ones.
    """

    def __init__(self, source: Any) -> None:
        require("google.auth.transport.requests", "cloud", "Signing in to Google Cloud")
        if isinstance(source, str) and source not in ("google_default", "cloud"):
            try:
                with open(os.path.expanduser(source)) as file:
                    source = json.load(file)
            except (OSError, ValueError):  # it may be a secret, so it is not shown
                raise ConfigError(
                    "'token' must be 'anon', 'google_default', 'cloud', credentials, or the path of their JSON file. "
                    "Pass an access token as 'bearer_token'."
                ) from None
        self._source = source
        self._found: Any = None
        self._was_refused = False

    def reload(self) -> None:
        self._found, self._was_refused = None, True

    def __call__(self) -> dict[str, Any]:
        from google.auth.transport.requests import Request

        found = self._found = self._found or self._load()
        if self._was_refused or not found.valid:
            found.refresh(Request())
            self._was_refused = False
        return {"token": found.token, "expires_at": found.expiry and found.expiry.replace(tzinfo=UTC)}

    def _load(self) -> Any:
        import google.auth
        from google.auth import compute_engine, credentials, exceptions

        if isinstance(self._source, Mapping):
            return google.auth.load_credentials_from_dict(dict(self._source), _SCOPES)[0]
        if self._source == "cloud":
            return compute_engine.Credentials()
        if self._source not in (None, "google_default"):
            return credentials.with_scopes_if_required(self._source, _SCOPES)
        try:
            return google.auth.default(_SCOPES)[0]
        except exceptions.DefaultCredentialsError:
            remedy = "Run `gcloud auth application-default login`, or check GOOGLE_APPLICATION_CREDENTIALS."
            raise NoCredentialsError.of("Google", remedy) from None

    def __reduce__(self) -> tuple[Any, ...]:
        return GoogleCredentials, (self._source,)
