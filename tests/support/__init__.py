"""What the tests share. Importing it sets up the environment that TensorFlow reads."""

import gc
import importlib.util
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# TF-Agents needs Keras 2. TF 2.15 has it built in, and there the variable must not be set.
if importlib.util.find_spec("tf_keras"):
    os.environ.setdefault("TF_USE_LEGACY_KERAS", "1")

# Tracing makes so many objects that collecting them at the usual rate takes a sixth of the time.
gc.set_threshold(50_000)
