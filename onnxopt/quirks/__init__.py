"""This package knows what each runtime gets wrong or lacks, and keeps a result clear of it."""
