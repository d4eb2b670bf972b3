"""Finding, checking and loading a checkpoint. Nothing in one is ever unpickled or run."""
