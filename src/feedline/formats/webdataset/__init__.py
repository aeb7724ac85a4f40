"""WebDataset: tar shards, in which consecutive files with one name up to the first dot are a sample.

`tar` walks a shard's headers, `sidecars` reads what Energon and wids have left beside the shards, `index` finds and
keeps where each sample lies, and `source` reads and decodes the samples.
"""
