"""Following a run's order without reading its rows, for `order`, `plan` and `prepare`."""
