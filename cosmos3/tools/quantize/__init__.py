"""`cosmos3 quantize`."""
