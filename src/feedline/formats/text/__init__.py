"""JSON Lines, CSV, TSV and lines of text.

`index` scans each file once. `stream` gives it UTF-8, and the file's `Syntax` (in `syntax`, `json` or `csv`) finds the
rows and the kinds of value in each column, from which `types` settles the types. To read, `source` gets the rows'
bytes from `blocks`, and has the same `Syntax` decode them.
"""
