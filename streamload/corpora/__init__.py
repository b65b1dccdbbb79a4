"""One reader for each outside format. Readers only parse: they yield records, and load no audio."""
