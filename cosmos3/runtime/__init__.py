"""The loaded model: where it runs, which weights are resident, its adapters and its codecs."""
