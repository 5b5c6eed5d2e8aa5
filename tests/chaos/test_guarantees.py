"""docs/guarantees.md names its evidence as `folder/test_file.py::test_name`."""

import re


def test_every_test_that_the_guarantees_name_exists(pytestconfig):
    root = pytestconfig.rootpath
    page = (root / "docs/guarantees.md").read_text()
    named = re.findall(r"`([\w/]+\.py)::(test_\w+)`", page)
    assert named and len(named) == page.count("::"), "A test is named in another form"
    missing = [
        f"{path}::{name}"
        for path, name in named
        if f"\ndef {name}(" not in (root / "tests" / path).read_text()
    ]
    assert not missing
