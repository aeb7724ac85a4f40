"""MosaicML Streaming's interface. `Stream` is in `config/streaming.py`, as ModernBERT's blocks use it too."""
