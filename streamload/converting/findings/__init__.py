"""Signs that a corpus was misread, judged on its samples. Start at tally.py."""
