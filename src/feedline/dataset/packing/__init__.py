"""`ds.pack`, whose stage is in packed.py.

When it is called, planner.py finds a plan (plan.py) in the cache, or makes one from a scan (lengths.py). A read looks
its packs up in the plan, reads their documents (documents.py), and copies those into place (rows.py).
"""
