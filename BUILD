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
    name = "specs",
    srcs = glob(
        ["tf_buffers/*.py"],
        exclude = [
            "tf_buffers/__init__.py",
            "tf_buffers/compat.py",
        ],
    ),
    deps = [
        ":numpy",
        ":tensorflow",
    ],
)

py_library(
    name = "ops",
    srcs = glob(["tf_buffers/ops/*.py"]),
    deps = [
        ":gin",
        ":numpy",
        ":specs",
        ":tensorflow",
    ],
)

py_library(
    name = "storage",
    srcs = glob(["tf_buffers/storage/*.py"]),
    deps = [
        ":numpy",
        ":ops",
        ":specs",
        ":tensorflow",
    ],
)

py_library(
    name = "writers",
    srcs = glob(["tf_buffers/writers/*.py"]),
    deps = [
        ":gin",
        ":ops",
        ":specs",
        ":storage",
        ":tensorflow",
    ],
)

py_library(
    name = "readers",
    srcs = glob(["tf_buffers/readers/*.py"]),
    deps = [
        ":gin",
        ":ops",
        ":specs",
        ":storage",
        ":tensorflow",
    ],
)

py_library(
    name = "samplers",
    srcs = glob(["tf_buffers/samplers/*.py"]),
    deps = [
        ":gin",
        ":numpy",
        ":ops",
        ":specs",
        ":storage",
        ":tensorflow",
    ],
)

py_library(
    name = "buffer_base",
    srcs = glob(
        ["tf_buffers/buffers/*.py"],
        exclude = [
            "tf_buffers/buffers/circular*.py",
            "tf_buffers/buffers/replay*.py",
            "tf_buffers/buffers/sharded*.py",
            "tf_buffers/buffers/trajectory*.py",
        ],
    ),
    deps = [
        ":numpy",
        ":ops",
        ":specs",
        ":storage",
        ":tensorflow",
    ],
)

py_library(
    name = "replay",
    srcs = glob(["tf_buffers/buffers/replay*.py"]),
    deps = [
        ":buffer_base",
        ":gin",
        ":numpy",
        ":ops",
        ":readers",
        ":samplers",
        ":specs",
        ":storage",
        ":tensorflow",
        ":writers",
    ],
)

py_library(
    name = "circular",
    srcs = glob(["tf_buffers/buffers/circular*.py"]),
    deps = [
        ":buffer_base",
        ":gin",
        ":numpy",
        ":ops",
        ":specs",
        ":storage",
        ":tensorflow",
    ],
)

py_library(
    name = "trajectory",
    srcs = glob(["tf_buffers/buffers/trajectory*.py"]),
    deps = [
        ":buffer_base",
        ":gin",
        ":numpy",
        ":ops",
        ":specs",
        ":storage",
        ":tensorflow",
        ":writers",
    ],
)

py_library(
    name = "sharded",
    srcs = glob(["tf_buffers/buffers/sharded*.py"]),
    deps = [
        ":buffer_base",
        ":gin",
        ":numpy",
        ":ops",
        ":readers",
        ":replay",
        ":samplers",
        ":specs",
        ":storage",
        ":tensorflow",
        ":writers",
    ],
)

py_library(
    name = "compat",
    srcs = ["tf_buffers/compat.py"],
    deps = [
        ":buffer_base",
        ":gin",
        ":numpy",
        ":specs",
        ":storage",
        ":tensorflow",
    ],
)

py_library(
    name = "observers",
    srcs = glob(["tf_buffers/observers/*.py"]),
    deps = [
        ":gin",
        ":numpy",
        ":replay",
        ":specs",
        ":tensorflow",
    ],
)

# What `import tf_buffers` gives.
py_library(
    name = "core",
    srcs = ["tf_buffers/__init__.py"],
    data = ["tf_buffers/py.typed"],
    imports = ["."],
    deps = [
        ":circular",
        ":compat",
        ":observers",
        ":ops",
        ":readers",
        ":replay",
        ":samplers",
        ":sharded",
        ":specs",
        ":trajectory",
        ":writers",
    ],
)

py_library(
    name = "integrations_base",
    srcs = glob(
        ["tf_buffers/integrations/*.py"],
        exclude = [
            "tf_buffers/integrations/gymnasium.py",
            "tf_buffers/integrations/minari.py",
            "tf_buffers/integrations/tf_agents.py",
        ],
    ),
    deps = [
        ":numpy",
        ":specs",
        ":tensorflow",
    ],
)

py_library(
    name = "integrations_gymnasium",
    srcs = ["tf_buffers/integrations/gymnasium.py"],
    deps = [
        ":gymnasium",
        ":integrations_base",
        ":numpy",
        ":specs",
        ":tensorflow",
    ],
)

py_library(
    name = "integrations_minari",
    srcs = ["tf_buffers/integrations/minari.py"],
    deps = [
        ":integrations_gymnasium",
        ":minari",
        ":numpy",
        ":replay",
        ":specs",
        ":tensorflow",
        ":tqdm",
        ":trajectory",
    ],
)

py_library(
    name = "integrations_tf_agents",
    srcs = ["tf_buffers/integrations/tf_agents.py"],
    deps = [
        ":buffer_base",
        ":gin",
        ":replay",
        ":samplers",
        ":specs",
        ":tensorflow",
        ":tf_agents",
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
        ":core",
        ":gin",
        ":gym",
        ":integrations_tf_agents",
        ":matplotlib",
        ":numpy",
        ":replay",
        ":specs",
        ":storage",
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
            ":integrations_gymnasium",
            ":integrations_minari",
            ":integrations_tf_agents",
            ":test_support",
        ],
    )
    for path in glob(["tests/*_test.py"])
]
