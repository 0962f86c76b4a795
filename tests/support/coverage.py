"""Print the table of docs/architectures.md, from the goldens themselves."""

from collections import defaultdict

from refengine.oracle.compare import checking
from refengine.oracle.formats.scenario import Scenario

COLUMNS = "seq_rm seq_cp seq_keep seq_add seq_div clear can_shift failed save load".split()


def table():
    seen, counts = defaultdict(set), defaultdict(int)
    for scenario in (check.golden for check in checking.collect([])):
        if not isinstance(scenario, Scenario):
            continue
        model, options = scenario.model.load()[0], scenario.context
        row = model.architecture, ", ".join(model._network.layout)
        counts[row] += 1
        for step in scenario.steps if options.type_k == "f32" or options.type_k[0] == "q" else ():
            column = "failed" if step.op == "decode" and step.expect.returns else step.op
            seen[row, column].add((options.kv_unified, options.type_k == "f32"))
    lines = [["Architecture", "Leaves", "Scenarios", *COLUMNS], ["---"] * (3 + len(COLUMNS))]
    for row in sorted(counts):
        lines.append([*row, counts[row], *(f"{len(seen[row, c])}/4" for c in COLUMNS)])
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


if __name__ == "__main__":
    print(table(), end="")
