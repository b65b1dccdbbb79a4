"""Decoding, encoding, resampling, features and augmentation: arrays in, arrays out."""
