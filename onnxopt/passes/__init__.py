"""A pass works on the whole graph. It takes a model, and returns how many changes it made."""
