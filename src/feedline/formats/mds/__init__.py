"""MosaicML Streaming's format. `source` finds each row's shard in the `index`, gets its bytes from `shards`, and has
`rows` decode them.
"""
