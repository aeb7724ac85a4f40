"""Chats: their text under a template (templates.py), and the tokens that the model is to write (responses.py)."""
