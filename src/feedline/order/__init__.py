"""Integer functions from positions to rows. Nothing here does I/O.

docs/order.md says what users are promised. The rules are in the docstrings of these modules, and `native/twin.py`
specifies the integer kernels. tests/order/golden.json pins the results. A change to any of them needs a new
ORDER_VERSION, with the old one still selectable.
"""

ORDER_VERSION = 1
