"""Azure Blob Storage, through obstore."""

import os
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from feedline.errors import ConfigError
from feedline.storage.faults import NoToken
from feedline.storage.processes import Environment
from feedline.storage.stores.cloud import CloudStore, is_on, unset
from feedline.storage.stores.credentials import NoCredentialsError, Provider

_CREDENTIAL_VARIABLES = {  # for each kind of credentials, in the order in which obstore prefers them
    "token": ("AZURE_STORAGE_TOKEN",),
    "account_key": ("AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_ACCESS_KEY", "AZURE_STORAGE_MASTER_KEY"),
    "federated_token_file": ("AZURE_FEDERATED_TOKEN_FILE",),
    "client_secret": ("AZURE_CLIENT_SECRET", "AZURE_STORAGE_CLIENT_SECRET"),
    "sas_key": ("AZURE_STORAGE_SAS_KEY", "AZURE_STORAGE_SAS_TOKEN"),
    "use_azure_cli": (),
}
_CONNECTION_FIELDS = {
    "accountname": "account_name",
    "accountkey": "account_key",
    "sharedaccesssignature": "sas_key",
    "blobendpoint": "endpoint",
    "usedevelopmentstorage": "use_emulator",
}


class AzureStore(CloudStore):
    """A container. It takes the options of adlfs."""

    kind = "az"
    aliases: ClassVar = {"sas_token": "sas_key", "access_key": "account_key", "bearer_token": "token"}
    refused: ClassVar = {
        "credential": "'account_key', 'sas_token', or obstore's AzureCredentialProvider as 'credential_provider'",
        "account_host": "'endpoint'",
    }
    credential_names: ClassVar = {"access_key": "account_key", "sas_token": "sas_key"}
    _has_answered = False

    def _resolve(self, provider: Provider | None) -> Provider | None:
        config = self._config
        if given := config.pop("connection_string", None):
            config |= {**_parse_connection_string(given), **config}
        elif not provider and config.keys().isdisjoint(("endpoint", *_CREDENTIAL_VARIABLES)):
            self._use_connection_variable()
        defaults = {
            "account_name": os.environ.get("AZURE_STORAGE_ACCOUNT_NAME") if "@" not in self._root else None,
            "endpoint": os.environ.get("AZURE_STORAGE_ENDPOINT") or os.environ.get("AZURE_ENDPOINT"),
        }
        defaults = {name: value for name, value in defaults.items() if value}
        config |= {**defaults, **getattr(provider, "config", {}), **config}
        return None if is_on(config.get("skip_signature")) else provider

    def _use_connection_variable(self) -> None:
        """Takes the settings in AZURE_STORAGE_CONNECTION_STRING, unless the user has named another account."""
        if text := os.environ.get("AZURE_STORAGE_CONNECTION_STRING"):
            found = _parse_connection_string(text)
            named = self._config.get("account_name") or self._root.partition("@")[2].partition(".")[0]
            if not named or named == found.get("account_name"):
                self._config |= found

    def _overruled(self, config: Mapping[str, Any]) -> Environment:
        preferred: list[str] = []
        for name, variables in _CREDENTIAL_VARIABLES.items():
            if name in config:
                return unset(*preferred)
            preferred += variables
        return ()

    def _call(self, request: str, path: str, *args: Any) -> Iterator[Any]:
        """Raises at once if obstore's last resort, the machine's own identity, does not answer the first request."""
        try:
            for reply in super()._call(request, path, *args):
                self._has_answered = True
                yield reply
        except NoToken:
            secrets = (*_CREDENTIAL_VARIABLES["federated_token_file"], *_CREDENTIAL_VARIABLES["client_secret"])
            if self._has_answered or unset(*secrets) or not self._config.keys().isdisjoint(_CREDENTIAL_VARIABLES):
                raise
            remedy = "Pass 'connection_string', 'account_key', 'sas_token' or 'use_azure_cli' in storage_options."
            raise NoCredentialsError.of("Azure", remedy) from None


def _parse_connection_string(text: Any) -> dict[str, str]:
    """Returns the settings that a connection string stands for."""
    pairs = (field.partition("=") for field in str(text).split(";"))
    fields = {name.strip().lower(): value.strip() for name, _, value in pairs}
    found = {setting: fields[name] for name, setting in _CONNECTION_FIELDS.items() if fields.get(name)}
    if "endpoint" in found:
        found["endpoint"] = found["endpoint"].rstrip("/")
        found.setdefault("account_name", found["endpoint"].partition("://")[2].partition(".")[0])
    elif "account_name" in found:
        host = f"{found['account_name']}.blob.{fields.get('endpointsuffix', 'core.windows.net')}"
        found["endpoint"] = f"{fields.get('defaultendpointsprotocol', 'https')}://{host}"
    elif "use_emulator" not in found:
        raise ConfigError("The connection string names no account. It needs AccountName= or BlobEndpoint=.")
    return found
