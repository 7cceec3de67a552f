"""`python -m models [NAME...]` fills the cache and prints the paths."""

import sys

from models.catalogue import MODELS

names = sys.argv[1:] or list(MODELS)
if unknown := [name for name in names if name not in MODELS]:
    sys.exit(f"no model named {', '.join(unknown)}; choose from {', '.join(MODELS)}")
for name in names:
    print(MODELS[name].path(), flush=True)
