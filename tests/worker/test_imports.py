"""What makes a worker's imports quicker changes none of their results."""

import inspect
import sys
from pathlib import Path

import transformers
from transformers.utils.import_utils import define_import_structure

from worker import imports


def test_transformers_exports_the_same_for_a_folder_as_for_its_init_file():
    folder = Path(transformers.__file__).parent / "models"
    assert define_import_structure(folder) == define_import_structure(str(folder / "__init__.py"))


def test_a_frames_module_is_the_one_that_inspect_finds():
    borrowed = eval("inspect.currentframe()", {"inspect": inspect, "__name__": "json"})
    for thing in inspect.currentframe(), borrowed, Path, sys:
        assert imports._module_of(thing) is inspect.getmodule(thing)
    assert imports._module_of(inspect.currentframe()) is sys.modules[__name__]
