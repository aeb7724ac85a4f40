"""An integration refuses a framework that is too old as it is imported."""

import importlib
import sys

import pytest

from feedline._versions import LOWEST


@pytest.mark.parametrize(
    ("integration", "library"),
    [("accelerate", "accelerate"), ("transformers", "transformers"), ("transformers", "accelerate")],
)
def test_the_error_says_what_to_install(monkeypatch, integration, library):
    importlib.import_module(name := f"feedline.integrations.{integration}")
    monkeypatch.delitem(sys.modules, name)
    monkeypatch.setattr(sys.modules[library], "__version__", "0.9.0")
    with pytest.raises(ImportError, match=f'0.9.0 is installed. Run: pip install "{library}>={LOWEST[library]}"'):
        importlib.import_module(name)
