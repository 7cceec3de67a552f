"""Read and write models: mapped reading, streamed writing and external data."""
