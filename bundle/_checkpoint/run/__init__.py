"""A run: the steps of one training job, wherever they are kept.

`scan` reads a folder into a `Holding`. A `Ledger` joins the holdings of all places, and `plan` decides from
it what to keep, copy and delete. Only `scan` and `side_files` do any I/O.
"""
