"""Which samples form which batch on which rank. Pure numpy, no I/O."""
