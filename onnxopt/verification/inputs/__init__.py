"""Find out what a model's inputs are for, and generate inputs that it accepts."""
