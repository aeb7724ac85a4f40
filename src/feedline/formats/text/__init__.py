"""JSON Lines, CSV, TSV and lines of text.

`fl.open` gets the source in `groups`, which has seen only the first rows, and can read a file front to back.

When row numbers are needed, `index` scans each file once. `stream` gives it UTF-8, and the `Syntax` of the file (in
`syntax`, `json` or `csv`) finds the rows and the kinds of value in each column, from which `types` settles the types.
To read, `source` gets the bytes of rows from `blocks`, and has the same `Syntax` decode them.
"""
