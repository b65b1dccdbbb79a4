"""The plan of a run whose layout or mix has changed. Start at replay.py."""
