"""The engine inside other servers. They bring the transport; fields mean what they mean to `cosmos3 serve`."""
