"""Bytes: local files, object stores, decompression, and the node cache."""

from feedline.storage import processes  # noqa: F401  (it must be listening before any fork)
