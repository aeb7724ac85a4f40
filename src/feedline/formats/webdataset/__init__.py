"""WebDataset: tar shards, in which consecutive files with one name up to the first dot are a sample.

`tar` parses headers, `walking` takes it through a shard, and `sidecars` reads what Energon and wids have left beside
the shards. `index` finds and keeps where each sample lies, and `source` gives the samples their columns.
"""
