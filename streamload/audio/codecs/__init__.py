"""Encoded bytes to samples and back, and where decoding can start within a file."""
