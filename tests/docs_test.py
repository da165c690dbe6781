"""Every code block in the README and docs/ works, and every link leads somewhere."""

import importlib.util
import json
import pathlib
import re
import shlex
import subprocess
import tempfile

from support import processes

import gin
from absl.testing import absltest, parameterized

import tf_buffers as tfb

_PAGES = [processes.ROOT / "README.md", *sorted((processes.ROOT / "docs").glob("*.md"))]
_NEEDS = {"gymnasium": "gymnasium", "offline": "minari"}


def _blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


class DocsTest(parameterized.TestCase):
    @parameterized.named_parameters((page.stem, page) for page in _PAGES if _blocks(page, "python"))
    def test_the_python_blocks_run_in_order(self, page):
        if page.stem in _NEEDS and not importlib.util.find_spec(_NEEDS[page.stem]):
            self.skipTest(f"{_NEEDS[page.stem]} is not installed")
        directory = self.enter_context(tempfile.TemporaryDirectory())
        with open(f"{directory}/page.py", "w") as script:
            script.write("\n".join(_blocks(page, "python")))
        processes.run("page.py", cwd=directory)

    def test_the_other_blocks_are_understood(self):
        # `.ci/run` and the command's own tests run these for real; most would take minutes here.
        from tf_buffers.cli import gin_files, main, train  # noqa: F401

        self.addCleanup(gin.clear_config)
        directory = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
        for page in _PAGES:
            for block in _blocks(page, "json"):
                json.loads(block)
            for block in _blocks(page, "gin"):
                (directory / "block.gin").write_text(block)
                gin_files.parse(directory / "block.gin", [])
            for line in "".join(_blocks(page, "sh")).splitlines():
                program, *arguments = shlex.split(line, comments=True)
                if program == "tf-buffers":
                    main._parser().parse_args(arguments)
                elif program == "make":
                    subprocess.run(
                        ["make", "-n", *arguments],
                        cwd=processes.ROOT,
                        check=True,
                        capture_output=True,
                    )

    def test_links_lead_to_files(self):
        for page in _PAGES:
            for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
                self.assertTrue((page.parent / target).exists(), f"{page.name}: {target}")

    def test_the_reference_has_every_public_name(self):
        reference = (processes.ROOT / "docs" / "api.md").read_text()
        for name in tfb.__all__ + tfb.ops.__all__:
            self.assertIn(name, reference)
        for cls in (
            tfb.ReplayBuffer,
            tfb.TrajectoryReplayBuffer,
            tfb.CircularBuffer,
            tfb.StagedObserver,
        ):
            for name in vars(cls):
                if not name.startswith("_"):
                    self.assertRegex(reference, rf"`{name}\b")


if __name__ == "__main__":
    absltest.main()
