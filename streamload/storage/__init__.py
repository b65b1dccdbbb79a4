"""Bytes only: locations, web servers and object stores, the disk cache, reading ahead, tars."""
