# For Bazel with --noenable_bzlmod; MODULE.bazel serves otherwise.
workspace(name = "tf_buffers")
