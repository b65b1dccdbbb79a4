"""Bytes from and to local files, web servers and object stores."""
