"""The goldens as pytest items: pytest --refengine-lib DIR, or --refengine-engine COMMAND.

Every run of pytest loads this, so it imports the rest only when it is asked for.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pytest

from refengine.errors import Error


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("refengine", "checking an engine with refengine").addoption
    add("--refengine-lib", type=Path, metavar="DIR", help="A build of llama.cpp.")
    add("--refengine-include", type=Path, action="append", default=[], help="Its headers.")
    add("--refengine-engine", metavar="COMMAND", help="A command that speaks the protocol.")
    add("--refengine-goldens", type=Path, action="append", default=[], help="Not the built-in.")
    add("--refengine-baseline", type=Path, metavar="FILE", help="The failures to accept.")
    add("--refengine-strict", action="store_true", help="Fail on known defects too.")
    add("--refengine-timeout", type=float, default=60, help="Seconds for each request.")


def pytest_configure(config: pytest.Config) -> None:
    if config.option.refengine_lib or config.option.refengine_engine:
        try:
            config.pluginmanager.register(_Run(config))
        except Error as error:
            raise pytest.UsageError(f"refengine: {error}") from None


class _Run:
    def __init__(self, config: pytest.Config) -> None:
        from .compare.checking import collect
        from .compare.reports import Baseline, Policy
        from .engines.targets import Target

        option, self.cleanup = config.option, ExitStack()
        config.add_cleanup(self.cleanup.close)
        named = option.refengine_lib, tuple(option.refengine_include), option.refengine_engine
        self.target = Target(*named, timeout=option.refengine_timeout)
        self.paths = option.refengine_goldens
        baseline = option.refengine_baseline and Baseline.load(option.refengine_baseline)
        self.policy = Policy(option.refengine_strict, baseline=baseline)
        self.engine = self.cleanup.enter_context(self.target.running())  # it starts when asked
        self.checks, self.outcomes = collect(self.paths), set[bool]()

    @pytest.hookimpl(tryfirst=True)  # before -k and --deselect are applied
    def pytest_collection_modifyitems(self, session: pytest.Session, items: list[Any]) -> None:
        parent = _Goldens.from_parent(session, name="refengine", nodeid="refengine", run=self)
        items += session.genitems(parent)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" and report.nodeid.startswith("refengine::"):
            self.outcomes.add(not report.skipped or hasattr(report, "wasxfail"))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self.outcomes == {False} and not hasattr(session.config, "workerinput"):
            print("\nrefengine: nothing was checked, because every golden was skipped")
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED


class _Goldens(pytest.Collector):
    def __init__(self, run: _Run, **node: Any) -> None:
        super().__init__(**node)
        self.run = run

    def collect(self) -> Iterator[pytest.Item]:
        for check in self.run.checks:
            yield _Golden.from_parent(self, name=check.name, check=check, run=self.run)


class _Golden(pytest.Item):
    def __init__(self, check: Any, run: _Run, **node: Any) -> None:
        super().__init__(**node)
        self.check, self.run = check, run

    def runtest(self) -> None:
        from .compare import checking, reports

        try:
            result = self.run.policy.judge(checking.run(self.check, self.run.engine))
        except Error as error:
            raise pytest.fail.Exception(str(error), pytrace=False) from None
        message = reports.describe(result)
        if self.run.policy.fails(result):
            flags = self.run.target.flags() + ["--strict"] * self.run.policy.strict
            rerun = reports.rerun_command(self.check, bool(self.run.paths), flags)
            pytest.fail(f"{message}\nrerun: {rerun}", pytrace=False)
        if result.status in ("defect", "accepted"):
            pytest.xfail(message)
        if result.status in ("unsupported", "skipped"):
            pytest.skip(message)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.check.path, 0, self.name
