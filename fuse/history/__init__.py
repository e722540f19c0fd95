"""History: remembering the last minutes of a video, and reranking classes by them."""
