"""Lance's own ways to shuffle."""

from importlib import import_module

from harness import BATCH

from peers.batching import arrow_tokens, shuffled_batches


def take(path):
    import lance

    dataset = lance.dataset(path)
    batches = shuffled_batches(dataset.count_rows())
    return lambda: (arrow_tokens(dataset.take(batch)) for batch in batches)


def batch_sampler(path, readahead):
    import lance
    from lance.sampler import ShardedBatchSampler

    dataset, sampler = lance.dataset(path), ShardedBatchSampler(rank=0, world_size=1, randomize=True)
    return lambda: map(arrow_tokens, sampler(dataset, batch_size=BATCH, batch_readahead=readahead))


def fragment_sampler(path, module="lance.sampler"):
    """`module` may also be "feedline.compat"."""
    import lance

    dataset, sampler = lance.dataset(path), import_module(module).ShardedFragmentSampler(0, 1, randomize=True)
    return lambda: map(arrow_tokens, sampler(dataset, batch_size=BATCH))
