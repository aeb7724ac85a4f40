"""JSON Lines, CSV, TSV and lines of text."""
