"""What a run's results come to: which of them count against it, and its reports."""

import json
import re
import shlex
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal
from xml.etree import ElementTree

from refengine.oracle.formats import documents
from refengine.quirks.names import QUIRKS

from .checking import Check
from .results import STATUSES, Result, step_of


class Baseline(documents.Strict):
    """The failures that a project accepts, each with the step at which it goes wrong."""

    format: Literal["refengine-baseline"]
    version: Literal[1]
    accepted: dict[str, int]

    @classmethod
    def load(cls, path: Path) -> "Baseline":
        return documents.parse(documents.read_json(path), cls, path)


@dataclass(frozen=True)
class Policy:
    strict: bool = False  # known defects fail
    exact_layout: bool = False  # other cells, state bytes and ties fail
    baseline: Baseline | None = None

    def fails(self, result: Result) -> bool:
        if result.status in ("layout", "tie"):
            return self.exact_layout
        return result.status == "failed" or (result.status == "defect" and self.strict)

    def judge(self, result: Result) -> Result:
        """A failure that has moved to an earlier step is a new one."""
        accepted = self.baseline.accepted if self.baseline else {}
        if self.fails(result) and result.name in accepted:
            if step_of(result.detail) >= accepted[result.name]:
                return replace(result, status="accepted")
        return result

    def baseline_for(self, results: list[Result]) -> Baseline:
        failing = {
            r.name: step_of(r.detail) for r in results if self.fails(r) or r.status == "accepted"
        }
        return Baseline(format="refengine-baseline", version=1, accepted=failing)


def rerun_command(check: Check, is_own_file: bool, flags: list[str]) -> str:
    paths = [str(check.path.absolute())] if is_own_file else []
    return shlex.join(["refengine", "check", *paths, "-k", check.name, *flags])


def checked_anything(results: list[Result]) -> bool:
    return any(result.status not in ("unsupported", "skipped") for result in results)


def counts(results: list[Result]) -> dict[str, int]:
    tally = Counter(result.status for result in results)
    return {status: tally[status] for status in STATUSES}


def summary(results: list[Result], policy: Policy) -> Iterator[str]:
    """What is common is said once, with its count."""
    for defect, meaning in QUIRKS.items():
        if names := [result.name for result in results if defect in result.defects]:
            yield f"known defect {defect}: {meaning} ({_some(names)})"
    for status in "layout", "tie":
        if alike := [result for result in results if result.status == status]:
            yield f"{status}, as in {_some([r.name for r in alike])}: {alike[0].detail}"
    lacking = [r.detail.rpartition("): ")[2] for r in results if r.status == "unsupported"]
    for what, n in Counter(lacking).most_common():
        yield f"unsupported: {what.removeprefix('opening the model: ')} ({n})"
    accepted = policy.baseline.accepted if policy.baseline else {}
    if mended := [r.name for r in results if r.status == "passed" and r.name in accepted]:
        yield f"the baseline can lose {_some(mended)}, now passing"
    always = "passed", "failed"
    yield ", ".join(
        f"{n} {status}" for status, n in counts(results).items() if n or status in always
    )


def _some(names: list[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")


def as_json(results: list[Result], policy: Policy, reruns: dict[str, str]) -> str:
    rows = [
        {"name": r.name, "status": r.status, "detail": r.detail, "defects": r.defects}
        | {"fails": policy.fails(r), "rerun": reruns.get(r.name)}
        for r in results
    ]
    return json.dumps(counts(results) | {"results": rows}, indent=2)


def as_junit(results: list[Result], policy: Policy, reruns: dict[str, str]) -> str:
    suite = ElementTree.Element("testsuite", name="refengine", tests=str(len(results)))
    for result in results:
        group, _, name = _for_xml(result.name).rpartition("/")
        case = ElementTree.SubElement(suite, "testcase", classname=group, name=name)
        message = _for_xml(describe(result))
        if policy.fails(result):
            failure = ElementTree.SubElement(case, "failure", message=message)
            failure.text = _for_xml(reruns.get(result.name, ""))
        elif result.status in ("layout", "tie"):
            ElementTree.SubElement(case, "system-out").text = message
        elif result.status != "passed":
            ElementTree.SubElement(case, "skipped", message=message)
    suite.set("failures", str(len(suite.findall("*/failure"))))
    suite.set("skipped", str(len(suite.findall("*/skipped"))))
    ElementTree.indent(suite)
    return ElementTree.tostring(suite, "unicode")


def describe(result: Result) -> str:
    defects = f" ({', '.join(result.defects)})" if result.defects else ""
    return f"{result.status} {result.name}{defects}: {result.detail}".removesuffix(": ")


def _for_xml(text: str) -> str:
    """XML cannot hold these characters, even escaped."""
    return re.sub("[\0-\b\v\f\x0e-\x1f\ud800-\udfff\ufffe\uffff]", "\ufffd", text)
