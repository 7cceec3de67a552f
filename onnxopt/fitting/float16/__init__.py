"""--float16: two analyses say what must stay in float32, and the rest is converted."""
