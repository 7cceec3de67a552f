"""Changes that the user asks for: inputs and outputs, opsets, avoided ops and float16."""
