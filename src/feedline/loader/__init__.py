"""The loaders. A batch goes `Loader -> Prefetcher -> make_batches -> stage.read -> source.read`.

`schedule` says which positions come next, `prefetch` reads them ahead in threads, and `batches` cuts each read into
batches, perhaps in `workers`. `read_ahead` fetches blocks before any read needs them. `state` saves and restores a
cursor, `ranks` finds this process's rank, and `output` converts to torch or JAX.
"""
