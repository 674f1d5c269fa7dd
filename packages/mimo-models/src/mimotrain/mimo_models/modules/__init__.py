"""The language model and the encoders, assembled from layers as their families say."""
