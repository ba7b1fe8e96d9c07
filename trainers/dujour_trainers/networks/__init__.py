"""The networks. They use only `keras.ops`, so that they run on every Keras backend."""
