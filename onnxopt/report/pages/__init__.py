"""Render the data of `--json` as HTML pages that need no other file and no script."""
