"""Reading announced byte ranges before they are needed. Start at read_ahead.py."""
