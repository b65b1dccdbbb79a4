"""Requests to web servers and object stores. Start at client.py."""
