"""From a data set to micro-batches: the pad token, collation, packing and order."""
