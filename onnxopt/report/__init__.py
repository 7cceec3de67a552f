"""What a model holds and what a run did: as plain data, and for the terminal."""
