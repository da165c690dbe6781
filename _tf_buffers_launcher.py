"""Starts the `tf-buffers` command.

TensorFlow reads its environment variables as it is imported, and importing any part of
`tf_buffers` imports it. So they are set here, outside the package.
"""

import importlib.util
import os
import sys

_INTERRUPTED = 130


def launch() -> int:
    """Runs the command, and returns its exit status."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # oneDNN announces itself at every log level, and small networks gain nothing from it.
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
    # TF-Agents needs Keras 2. TF 2.15 has it built in, and there the variable must not be set.
    if importlib.util.find_spec("tf_keras"):
        os.environ["TF_USE_LEGACY_KERAS"] = "1"
    else:
        os.environ.pop("TF_USE_LEGACY_KERAS", None)
    try:
        from tf_buffers.cli import main

        return main.main(sys.argv[1:])
    except KeyboardInterrupt:
        return _INTERRUPTED


if __name__ == "__main__":
    sys.exit(launch())
