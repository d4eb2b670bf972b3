"""Many engines behind one, on Ray. Only `session`, `bundles`, `remote` and `launch` import Ray."""
