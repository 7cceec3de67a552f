"""Give a model that was exported for one batch size any other.

The result computes what runs of the original do, side by side. A tensor that depends on the
samples holds all of them, and every other tensor keeps the value that it has in the original.
"""
