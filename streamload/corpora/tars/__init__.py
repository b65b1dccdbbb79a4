"""Tars that other programs wrote. Start at reader.py."""
