"""Credentials that expire. They are renewed here, and given to the stores' clients as plain settings."""

import threading
import time
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any

from feedline._locks import ProcessLock
from feedline.errors import ConfigError
from feedline.storage.faults import Denied

Provider = Callable[[], Mapping[str, Any]]

_LONGEST_MARGIN = 300.0  # seconds before they expire at which credentials are renewed
_ASK_AGAIN_AFTER = 30.0


class LibraryProvider:
    """A provider that asks a cloud's own library, which renews the credentials by itself and may be asked often."""

    def reload(self) -> None:
        """Forgets what it has found, since the store refused that."""

    def describe(self, error: Exception) -> str:
        """Returns what one of the library's errors says, as far as that can hold no secret."""
        return type(error).__name__


class NoCredentialsError(ConfigError):
    """A store wants credentials, and there are none."""

    @classmethod
    def of(cls, cloud: str, remedy: str) -> "NoCredentialsError":
        public = "For public data, pass storage_options={'anonymous': True}."
        return cls(f"No {cloud} credentials were found. {remedy} {public}")


class Credentials:
    """The credentials that a provider gives. `names` has the settings' names for those of its fields that differ."""

    def __init__(self, provider: Provider, names: Mapping[str, str], url: str) -> None:
        self._provider, self._names, self._url = provider, names, url
        self._settings: dict[str, str] = {}
        self._renew_at = self._expires_at = 0.0
        self._used = threading.local()
        self._lock = ProcessLock()

    def current(self) -> dict[str, str]:
        """Returns the credentials as settings. If an early renewal fails, the old ones serve until they expire."""
        with self._lock:
            if time.time() >= self._renew_at:
                try:
                    self._renew()
                except (Denied, NoCredentialsError):
                    if (left := self._expires_at - time.time()) <= 0:
                        raise
                    self._renew_at = time.time() + min(left / 2, _ASK_AGAIN_AFTER)
            self._used.settings = self._settings
            return self._settings

    def replace_refused(self) -> bool:
        """Renews the credentials after a refusal, and returns whether they differ from those that this thread used."""
        with self._lock:
            refused = getattr(self._used, "settings", None)
            if refused == self._settings:
                if isinstance(self._provider, LibraryProvider):
                    self._provider.reload()
                self._renew()
            return refused is not None and refused != self._settings

    def _renew(self) -> None:
        provider = self._provider
        try:
            found = dict(provider())
        except NoCredentialsError:
            raise
        except Exception as error:  # its message may hold a secret
            cause = provider.describe(error) if isinstance(provider, LibraryProvider) else type(error).__name__
            raise Denied(self._url, f"getting credentials failed with {cause}") from None
        expiry, now = found.pop("expires_at", None), time.time()
        if not isinstance(expiry, datetime | None) or not all(isinstance(v, str | None) for v in found.values()):
            raise ConfigError("credential_provider must return strings, and a datetime or None as 'expires_at'.")
        self._expires_at = expiry.timestamp() if expiry else float("inf")
        if isinstance(provider, LibraryProvider):
            self._renew_at = min(now + _ASK_AGAIN_AFTER, self._expires_at)
        else:
            self._renew_at = self._expires_at - min((self._expires_at - now) / 2, _LONGEST_MARGIN)
        self._settings = {self._names.get(name, name): value.strip() for name, value in found.items() if value}

    def __reduce__(self) -> tuple[Any, ...]:
        return Credentials, (self._provider, self._names, self._url)
