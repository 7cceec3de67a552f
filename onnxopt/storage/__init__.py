"""Between files and the IR: mapped reading, streamed writing, external data."""
