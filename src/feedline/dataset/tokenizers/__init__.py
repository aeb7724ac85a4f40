"""Tokenizers: finding their files, reading them as `AutoTokenizer` does, and running them on an engine."""
