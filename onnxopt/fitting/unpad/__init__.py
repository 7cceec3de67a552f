"""Compute only the real tokens of a padded batch, for --unpad."""
