"""Finding, checking, reading and writing a checkpoint's files. Nothing in one is ever unpickled or run."""
