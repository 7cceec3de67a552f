"""`python -m models [NAME...]` fills the cache and prints the paths."""

import sys

from models.catalogue import ALL_MODELS, EDGE_MODELS, FOLDERS, TUNED_MODELS, folder

entries = ALL_MODELS | EDGE_MODELS | TUNED_MODELS
known = [*entries, *FOLDERS]
names = sys.argv[1:] or [*ALL_MODELS, *EDGE_MODELS, *FOLDERS]
if unknown := [name for name in names if name not in known]:
    sys.exit(f"no model named {', '.join(unknown)}; choose from {', '.join(known)}")
for name in names:
    print(folder(name) if name in FOLDERS else entries[name].path(), flush=True)
