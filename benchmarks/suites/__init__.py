"""The workloads. Every module here is a suite, and is found by being here."""

import importlib
import pkgutil

from ..workload import Workload


def all_workloads() -> list[Workload]:
    suites = (
        importlib.import_module(f"{__name__}.{module.name}")
        for module in pkgutil.iter_modules(__path__)
    )
    return [item for suite in suites for item in vars(suite).values() if isinstance(item, Workload)]
