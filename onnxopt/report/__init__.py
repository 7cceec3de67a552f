"""What a model holds and what a run did: as plain data, for the terminal and as a page."""
