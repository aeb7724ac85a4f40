"""ModernBERT's loaders: the keys of a `block`, the `pipeline` that it describes, and its trainer's `text_data`."""
