"""From videos and annotations to a token store."""
