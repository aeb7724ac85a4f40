"""The formats, each of which turns stored files into a `Source`: rows in blocks, and a read of many rows at once.

Start with `source`, and with `columns`, which a read returns. `fl.open` calls `detect`, which asks `finding` for the
files and `registry` for their format. `spans` and `decoded` are what several formats share.
"""
