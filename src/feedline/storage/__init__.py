"""The bytes under every format: stores, the node's cache, blocks held in a process, and the results of scans.

Read it from the bottom up. `stores/` reaches files, `paths` and `listing` find them, and `fetching` gets their
contents, through `codecs` and `cache`. `blocks` holds what a process has loaded, `ranges` reads spans from that, and
`derived` keeps what took a pass over the data. `stores.changes` has the rule for data that changes meanwhile.
"""

from feedline.storage import processes  # noqa: F401  (it must be listening before any fork)
