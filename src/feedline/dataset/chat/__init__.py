"""Chats and completions.

`templates` makes the text of a chat, and `responses` finds the tokens in it that the model is to write. `completions`
joins a prompt to its completions.
"""
