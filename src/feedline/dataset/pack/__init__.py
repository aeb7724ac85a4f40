"""`ds.pack`, whose stage is in stage.py.

When it is called, planning.py finds a plan (plan.py) in the cache, or makes one from the documents' lengths. A read
looks its packs up in the plan, reads their documents (documents.py), and copies those into place (rows.py).

With `online=True` the stage is in online.py, and has no plan. A read asks the lanes for packs by number (lanes.py), and
they have their next blocks made from the files (blocks.py).

What does not depend on a plan is in options.py, columns.py and rows.py.
"""
