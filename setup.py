"""Builds the Cython. Everything else is declared in pyproject.toml."""

from Cython.Build import cythonize
from setuptools import Extension, setup

setup(
    ext_modules=cythonize([Extension("refengine.weights._scan", ["refengine/weights/_scan.pyx"])])
)
