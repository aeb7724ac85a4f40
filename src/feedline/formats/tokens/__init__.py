"""Files of bare tokens."""
