"""Reading chosen frames of a video file, a folder of images or a tar."""
