"""What a new format is made of. docs/extending.md walks through one."""

from feedline.formats.columns import Dense, Values, Vectors
from feedline.formats.media import ImageFile, Media
from feedline.formats.registry import Format
from feedline.formats.source import Source
from feedline.formats.spans import SpanSource
from feedline.order.layout import Layout
from feedline.storage.listing import StoredFile

__all__ = ["Dense", "Format", "ImageFile", "Layout", "Media", "Source", "SpanSource", "StoredFile", "Values", "Vectors"]
