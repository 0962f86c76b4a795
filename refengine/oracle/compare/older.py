from dataclasses import dataclass
@dataclass(frozen=True)
class Difference:
    name: str
    title: str
def difference_of(result, golden): return None
