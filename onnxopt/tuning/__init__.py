"""Choose among the alternatives by timing them, and apply what was chosen."""
