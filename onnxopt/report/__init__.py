"""Describe what a model holds and what a command did, as plain data and as HTML pages."""
