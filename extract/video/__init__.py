"""From a video, a frame folder or a tar to the pixels of clips. No torch."""
