"""Sharing out work among processes that have nothing in common but a cache folder."""

from feedline.storage.cache import Cache

claimed = Cache.claimed
