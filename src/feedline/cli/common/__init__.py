"""What the commands share: their arguments, their output, and following a run without reading its rows."""
