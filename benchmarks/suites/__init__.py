"""The workloads. Every module here is a suite, and is found by being here."""

import importlib
import pkgutil

from ..workload import Workload


def all_workloads() -> list[Workload]:
    suites = (
        importlib.import_module(f"{__name__}.{module.name}")
        for module in pkgutil.iter_modules(__path__)
    )
    # A suite that makes its workloads in a loop lists them.
    items = (each for suite in suites for each in getattr(suite, "WORKLOADS", vars(suite).values()))
    return [item for item in items if isinstance(item, Workload)]
