"""Store weights in fewer bits, in forms that reach fast kernels."""
