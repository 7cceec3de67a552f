"""Convert a model for --float16. Two analyses say what must stay in float32."""
