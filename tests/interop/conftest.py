import os

os.environ["KERAS_BACKEND"] = "jax"  # Before Keras is imported.
