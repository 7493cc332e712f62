"""Reading frames by time, from a video file or a folder of pictures."""
