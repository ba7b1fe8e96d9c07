"""The candidate sources and the features of the second stage, shared by training and serving."""
