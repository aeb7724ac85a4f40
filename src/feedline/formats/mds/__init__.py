"""MosaicML Streaming's format."""
