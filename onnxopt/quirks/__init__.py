"""What a runtime gets wrong or lacks, and how a result is kept clear of it."""
