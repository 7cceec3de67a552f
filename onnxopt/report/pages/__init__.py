"""Reports as HTML pages that need no other file and no script, from the data of `--json`."""
