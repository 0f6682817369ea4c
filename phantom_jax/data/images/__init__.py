"""Image decoding, preprocessing, content digests and the pixel cache."""
