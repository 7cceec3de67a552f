"""The engine that applies rules, and the helpers that rules are written with."""
