import pytest

from stoker.arguments import need
from tests.support import run_python


def test_numpy_batches_import_no_framework_and_no_extra():
    code = """
        import sys, numpy
        before = set(sys.modules)
        import stoker
        list(stoker.Loader(stoker.from_arrays({"x": [[1], [2, 3]]}), 2, shuffle=True))
        print(*{name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names - {"numpy"})
    """
    assert run_python(code).split() == ["stoker"]


def test_a_missing_extra_gives_its_install_command():
    with pytest.raises(ModuleNotFoundError, match=r"stoker\[extra\].*pip install first second"):
        need("not_installed.inner", "extra", "first second")
