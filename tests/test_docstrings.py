"""Every public name has a NumPy-style docstring, whose examples run."""

import doctest
import importlib
import inspect
import pkgutil
import re

import matplotlib.pyplot as plt
import pytest

import fastproto as fp


def _public_objects():
    found = {}
    modules = [module.name for module in pkgutil.walk_packages(fp.__path__, "fastproto.")]
    for name in ["fastproto", *(name for name in modules if "._" not in name)]:
        module = importlib.import_module(name)
        for member in (getattr(module, each) for each in getattr(module, "__all__", ())):
            if callable(member) and member.__module__.startswith("fastproto"):
                found[f"{member.__module__}.{member.__qualname__}"] = member
    for owner in [*filter(inspect.isclass, found.values())]:
        for name, method in inspect.getmembers(
            owner, lambda m: inspect.isfunction(m) or inspect.ismethod(m)
        ):
            if not name.startswith("_") and method.__module__.startswith("fastproto"):
                found[f"{method.__module__}.{method.__qualname__}"] = method
    return {name.removeprefix("fastproto."): member for name, member in found.items()}


PUBLIC = _public_objects()


def sections(member):
    parts = re.split(r"^(\w[\w ]*)\n-{3,}\n", inspect.getdoc(member) + "\n", flags=re.MULTILINE)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def test_the_search_for_public_names_finds_them():
    assert {"search.nearest", "index.PrototypeIndex.nearest", "plot._results.confusion"} < set(
        PUBLIC
    )
    assert all(getattr(fp, name) in PUBLIC.values() for name in fp.__all__ if name != "ENGINES")


@pytest.mark.parametrize("name", PUBLIC)
def test_it_describes_each_parameter_and_its_result(name):
    member, found = PUBLIC[name], sections(PUBLIC[name])
    if inspect.isclass(member) and issubclass(member, Exception):
        return
    signature = inspect.signature(member)
    described = found.get("Parameters", "") + found.get("Attributes", "")
    headings = " ".join(re.findall(r"^\S[^:\n]*", described, re.MULTILINE))
    assert set(signature.parameters) - {"self"} <= set(re.findall(r"\w+", headings))
    returns_nothing = signature.return_annotation in (None, "None") or name == "plans.use_engine"
    assert inspect.isclass(member) or returns_nothing or {"Returns", "Yields"} & set(found)


@pytest.mark.parametrize("name", [*PUBLIC, "metrics"])
@pytest.mark.usefixtures("only_listed_kernels")
def test_its_examples_run(name):
    plt.switch_backend("agg")
    examples = sections(PUBLIC.get(name, fp.metrics))["Examples"]
    test = doctest.DocTestParser().get_doctest(examples, {}, name, None, 0)
    results = doctest.DocTestRunner().run(test)
    plt.close("all")
    assert results.attempted
    assert not results.failed


@pytest.mark.parametrize("name", PUBLIC)
def test_its_source_can_be_shown(name):
    assert name.rpartition(".")[2] in inspect.getsource(PUBLIC[name])
