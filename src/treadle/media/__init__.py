"""Images in requests: fetching, decoding and resizing."""
