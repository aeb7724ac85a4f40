"""Folders of images, audio or video, with a file for each row.

`formats.trees` lists a folder into arrays and tells whether it is of this kind. `rows` chooses its rows and their
labels, captions or metadata, and `source` reads the files.
"""
