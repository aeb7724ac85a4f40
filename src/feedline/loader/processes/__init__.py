"""Worker processes, for loaders and for the writer: the `parent`'s side, the `child`'s, and the `wire` between."""
