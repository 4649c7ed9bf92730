"""``compare``, ``tune`` and ``Comparison``.

A comparison goes through these steps:

1. ``preflight`` makes the folds, and refuses what would spoil the result. It takes the rows of
   each fold from ``splitting``, and holds them out by ``slicing`` where that leaves the model as it
   is, and otherwise by ``masking``. ``leaks`` and ``likeness`` hold its checks.
2. ``runs`` trains and scores each row of the table on each fold.
3. ``result`` makes the table from the statistics in ``evidence``, and ``verdict`` words it.
"""
