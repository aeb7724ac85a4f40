"""Datasets, and the stages that they are made of.

A user holds a `Dataset` (dataset.py, opening.py), and each of its methods puts one more `Stage` (stage.py) on top of
the last. Every operation has a module of its name. pipeline.py has what works on any stage, scan.py the passes over the
data, and descriptions.py what a saved state needs.
"""
