"""The page of `streamload.show`: a set or a dataset, to see and to hear."""
