"""`python -m models [NAME...]` fills the cache and prints the paths."""

import sys

from models.catalogue import ALL_MODELS

names = sys.argv[1:] or list(ALL_MODELS)
if unknown := [name for name in names if name not in ALL_MODELS]:
    sys.exit(f"no model named {', '.join(unknown)}; choose from {', '.join(ALL_MODELS)}")
for name in names:
    print(ALL_MODELS[name].path(), flush=True)
