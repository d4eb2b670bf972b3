"""The HTTP server. It knows the engine by `engine.interface` alone, and a checkpoint by its configs."""
