# One library for each layer, lowest first. tests/layers_test.py holds `deps` to the imports.

package(default_visibility = ["//visibility:public"])

licenses(["notice"])

exports_files(["LICENSE"])

# These come from the interpreter's environment, as setup.py installs them. To build
# hermetically, give each a dependency on your own copy.
[py_library(name = name) for name in [
    "absl",
    "gin",
    "gym",
    "gymnasium",
    "matplotlib",
    "minari",
    "numpy",
    "tensorflow",
    "tf_agents",
    "tqdm",
]]

py_library(
    name = "base",
    srcs = [
        "tf_buffers/elements.py",
        "tf_buffers/tf_internals.py",
        "tf_buffers/validate.py",
    ],
    deps = [":tensorflow"],
)

py_library(
    name = "ops",
    srcs = glob(["tf_buffers/ops/*.py"]),
    deps = [
        ":base",
        ":gin",
        ":numpy",
        ":tensorflow",
    ],
)

py_library(
    name = "inputs",
    srcs = glob(["tf_buffers/inputs/*.py"]),
    deps = [
        ":base",
        ":numpy",
        ":ops",
        ":tensorflow",
    ],
)

py_library(
    name = "runtime",
    srcs = glob(["tf_buffers/runtime/*.py"]),
    deps = [
        ":base",
        ":inputs",
        ":numpy",
        ":ops",
        ":tensorflow",
    ],
)

py_library(
    name = "tables",
    srcs = glob(["tf_buffers/tables/*.py"]),
    deps = [
        ":base",
        ":gin",
        ":inputs",
        ":numpy",
        ":ops",
        ":runtime",
        ":tensorflow",
    ],
)

py_library(
    name = "saving",
    srcs = glob(["tf_buffers/saving/*.py"]),
    deps = [
        ":base",
        ":inputs",
        ":numpy",
        ":ops",
        ":runtime",
        ":tables",
        ":tensorflow",
    ],
)

py_library(
    name = "writers",
    srcs = glob(["tf_buffers/writers/*.py"]),
    deps = [
        ":base",
        ":gin",
        ":inputs",
        ":ops",
        ":tensorflow",
    ],
)

py_library(
    name = "readers",
    srcs = glob(["tf_buffers/readers/*.py"]),
    deps = [
        ":base",
        ":gin",
        ":inputs",
        ":ops",
        ":runtime",
        ":tables",
        ":tensorflow",
    ],
)

py_library(
    name = "samplers",
    srcs = glob(["tf_buffers/samplers/*.py"]),
    deps = [
        ":base",
        ":gin",
        ":inputs",
        ":ops",
        ":runtime",
        ":tables",
        ":tensorflow",
    ],
)

py_library(
    name = "buffer",
    srcs = [
        "tf_buffers/buffer.py",
        "tf_buffers/datasets.py",
        "tf_buffers/engine.py",
        "tf_buffers/gating.py",
        "tf_buffers/pacing.py",
        "tf_buffers/reaching.py",
        "tf_buffers/source.py",
    ],
    deps = [
        ":base",
        ":gin",
        ":inputs",
        ":numpy",
        ":ops",
        ":runtime",
        ":samplers",
        ":saving",
        ":tables",
        ":tensorflow",
    ],
)

py_library(
    name = "replay",
    srcs = glob(["tf_buffers/replay/*.py"]),
    deps = [
        ":base",
        ":buffer",
        ":gin",
        ":inputs",
        ":numpy",
        ":ops",
        ":readers",
        ":runtime",
        ":samplers",
        ":saving",
        ":tables",
        ":tensorflow",
        ":writers",
    ],
)

py_library(
    name = "trajectory",
    srcs = glob(["tf_buffers/trajectory/*.py"]),
    deps = [
        ":base",
        ":buffer",
        ":gin",
        ":inputs",
        ":numpy",
        ":ops",
        ":runtime",
        ":samplers",
        ":saving",
        ":tables",
        ":tensorflow",
        ":writers",
    ],
)

py_library(
    name = "sharded",
    srcs = glob(["tf_buffers/sharded/*.py"]),
    deps = [
        ":base",
        ":buffer",
        ":gin",
        ":inputs",
        ":numpy",
        ":ops",
        ":readers",
        ":replay",
        ":runtime",
        ":samplers",
        ":saving",
        ":tables",
        ":tensorflow",
        ":writers",
    ],
)

py_library(
    name = "observers",
    srcs = glob(["tf_buffers/observers/*.py"]),
    deps = [
        ":base",
        ":gin",
        ":inputs",
        ":numpy",
        ":ops",
        ":replay",
        ":tables",
        ":tensorflow",
        ":trajectory",
    ],
)

py_library(
    name = "compat",
    srcs = glob(["tf_buffers/compat/*.py"]),
    deps = [
        ":base",
        ":buffer",
        ":gin",
        ":inputs",
        ":numpy",
        ":ops",
        ":runtime",
        ":saving",
        ":tables",
        ":tensorflow",
    ],
)

py_library(
    name = "mixture",
    srcs = [
        "tf_buffers/mixture.py",
        "tf_buffers/mixing.py",
    ],
    deps = [
        ":base",
        ":buffer",
        ":gin",
        ":inputs",
        ":ops",
        ":runtime",
        ":samplers",
        ":tensorflow",
    ],
)

py_library(
    name = "core",
    srcs = ["tf_buffers/__init__.py"],
    deps = [
        ":base",
        ":buffer",
        ":compat",
        ":mixture",
        ":observers",
        ":ops",
        ":readers",
        ":replay",
        ":samplers",
        ":sharded",
        ":tables",
        ":trajectory",
        ":writers",
    ],
)

py_library(
    name = "integrations_base",
    srcs = [
        "tf_buffers/integrations/__init__.py",
        "tf_buffers/integrations/recorder.py",
        "tf_buffers/integrations/loading.py",
    ],
    deps = [
        ":base",
        ":inputs",
        ":numpy",
        ":replay",
        ":tensorflow",
        ":tqdm",
        ":trajectory",
        ":writers",
    ],
)

py_library(
    name = "integrations_gymnasium",
    srcs = ["tf_buffers/integrations/gymnasium.py"],
    deps = [
        ":base",
        ":gymnasium",
        ":integrations_base",
        ":tensorflow",
    ],
)

py_library(
    name = "integrations_tf_agents",
    srcs = glob(["tf_buffers/integrations/tf_agents/*.py"]),
    deps = [
        ":base",
        ":buffer",
        ":gin",
        ":ops",
        ":readers",
        ":replay",
        ":samplers",
        ":tensorflow",
        ":tf_agents",
        ":trajectory",
    ],
)

py_library(
    name = "integrations_d4rl",
    srcs = ["tf_buffers/integrations/d4rl.py"],
    deps = [
        ":base",
        ":inputs",
        ":integrations_base",
        ":numpy",
        ":tensorflow",
    ],
)

py_library(
    name = "integrations_rlds",
    srcs = glob(["tf_buffers/integrations/rlds*.py"]),
    deps = [
        ":base",
        ":inputs",
        ":integrations_base",
        ":numpy",
        ":replay",
        ":tensorflow",
        ":trajectory",
        ":writers",
    ],
)

py_library(
    name = "integrations_minari",
    srcs = ["tf_buffers/integrations/minari.py"],
    deps = [
        ":inputs",
        ":integrations_base",
        ":integrations_gymnasium",
        ":minari",
        ":numpy",
        ":tensorflow",
    ],
)

py_library(
    name = "cli",
    srcs = glob([
        "_tf_buffers_launcher.py",
        "tf_buffers/cli/*.py",
    ]),
    data = glob(["configs/*.gin"]),
    deps = [
        ":base",
        ":core",
        ":gin",
        ":gym",
        ":inputs",
        ":integrations_tf_agents",
        ":matplotlib",
        ":numpy",
        ":replay",
        ":runtime",
        ":samplers",
        ":saving",
        ":tensorflow",
        ":tf_agents",
        ":tqdm",
    ],
)

# The tests also need the packages of setup.py's extras `agents` and `test`.
py_library(
    name = "test_support",
    testonly = True,
    srcs = glob(["tests/support/*.py"]),
    imports = ["tests"],
    deps = [
        ":absl",
        ":core",
        ":gymnasium",
        ":numpy",
        ":tensorflow",
        ":tf_agents",
    ],
)

# What the tests read or run, besides the library.
filegroup(
    name = "test_data",
    testonly = True,
    srcs = glob(
        [
            "*.md",
            "BUILD",
            "benchmarks/**",
            "docs/**",
            "examples/**",
            "setup.py",
            "tests/**",
        ],
        exclude = ["**/__pycache__/**"],
    ),
)

[
    py_test(
        name = path[len("tests/"):-len(".py")],
        srcs = [path],
        data = [":test_data"],
        deps = [
            ":cli",
            ":core",
            ":integrations_d4rl",
            ":integrations_gymnasium",
            ":integrations_minari",
            ":integrations_rlds",
            ":integrations_tf_agents",
            ":test_support",
        ],
    )
    for path in glob(["tests/*_test.py"])
]
