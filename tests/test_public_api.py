"""Every public name is documented, and every docstring's examples run."""

import doctest
import inspect
import pkgutil
import tomllib
from functools import cached_property
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
from numpydoc.validate import Validator, get_doc_object

import skymuse.inference
import skymuse.model

ROOT = Path(__file__).parents[1]
PACKAGES = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
MODULE_NAMES = sorted(
    {*PACKAGES}
    | {
        module.name
        for package in PACKAGES
        for module in pkgutil.iter_modules(import_module(package).__path__, f"{package}.")
    }
)
PUBLIC_MODULE_NAMES = [name for name in MODULE_NAMES if "._" not in name]


def list_public_objects(module):
    """Yield a module's public functions and classes, and the classes' public methods and properties."""
    defined = [
        name for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__
    ]
    for name in getattr(module, "__all__", [name for name in defined if not name.startswith("_")]):
        value = getattr(module, name)
        if inspect.isfunction(value) or inspect.isclass(value):
            yield name, value
        for attribute, member in vars(value).items() if inspect.isclass(value) else ():
            is_callable = inspect.isfunction(member) or isinstance(member, classmethod | staticmethod)
            if not attribute.startswith("_") and (
                is_callable or isinstance(member, property | cached_property)
            ):
                yield f"{name}.{attribute}", getattr(value, attribute)


def find_docstring_faults(value):
    if not value.__doc__:
        return ["no docstring"]
    if not callable(value):
        return []
    docstring = Validator(get_doc_object(value))
    sections = ("Parameters", "Attributes") if inspect.isclass(value) else ("Parameters",)
    documented = {
        name.strip(" *")
        for section in sections
        for entry in docstring.doc[section]
        for name in entry.name.split(",")
    }
    if inspect.isclass(value) and issubclass(value, BaseException):
        return []
    signature = inspect.signature(value)
    faults = [f"{name} is not documented" for name in signature.parameters.keys() - documented - {"self"}]
    if not inspect.isclass(value):
        if signature.return_annotation is not None and not (docstring.returns or docstring.yields):
            faults.append("no Returns section")
        if "raise " in inspect.getsource(value) and not docstring.doc["Raises"]:
            faults.append("no Raises section")
    return faults


@pytest.mark.parametrize("name", PUBLIC_MODULE_NAMES)
def test_public_names_have_complete_docstrings(name):
    faults = {
        label: find_docstring_faults(value) for label, value in list_public_objects(import_module(name))
    }
    assert not {label: found for label, found in faults.items() if found}


def test_docstring_examples_run():
    namespace = {"np": np} | {
        name: getattr(package, name)
        for package in (skymuse.model, skymuse.inference)
        for name in package.__all__
    }
    results = [doctest.testmod(import_module(name), extraglobs=namespace) for name in MODULE_NAMES]
    assert sum(result.failed for result in results) == 0 < sum(result.attempted for result in results)


def test_every_package_is_installed():
    directories = {
        path.parent for top in ("model", "inference", "analysis") for path in (ROOT / top).rglob("*.py")
    }
    assert {".".join(("skymuse", *path.relative_to(ROOT).parts)) for path in directories} == {*PACKAGES}
