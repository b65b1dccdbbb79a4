"""Fbank and mel features, and the kernel that computes them."""
