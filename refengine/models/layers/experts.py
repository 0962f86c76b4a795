"""A mixture of experts: many feed-forward networks, of which each token visits a few."""

import numpy as np

from refengine.errors import ModelError
from refengine.kernels.formats import Tensor
from refengine.kernels.spec.experts import Routing

from ..hyperparameters import Hyperparameters
from ..ops import Activation, Ops
from .basic import FeedForward, Linear, read_stack

MAX_EXPERTS = 4096


class Experts:
    """Shapes in comments: U is how many experts a token uses."""

    def __init__(
        self,
        hp: Hyperparameters,
        layer: int,
        n_shared: int = 0,
        gelu: bool = False,
        weigh_inputs: bool = False,
        **routing: bool | float,
    ) -> None:
        file, name, self.gelu, self.weigh_inputs = hp.file, f"blk.{layer}", gelu, weigh_inputs
        n, n_ff = hp.count("expert_count"), hp.of_layer("expert_feed_forward_length", layer)
        self.routing = _routing(hp, layer, n)._replace(**routing)  # type: ignore[arg-type]
        self.router = Linear(file, f"{name}.ffn_gate_inp", hp.n_embd, n)
        bias = f"{name}.exp_probs_b.bias"
        self.bias = file.floats(bias, n) if bias in file else np.zeros(n, np.float32)

        self.gate_up: list[tuple[Tensor, ...]]
        if f"{name}.ffn_gate_up_exps.weight" in file:
            both = read_stack(file, f"{name}.ffn_gate_up_exps", n, hp.n_embd, 2 * n_ff)
            self.gate_up = [tuple(Tensor(t.format, h) for h in np.split(t.data, 2)) for t in both]
        else:
            gates = read_stack(file, f"{name}.ffn_gate_exps", n, hp.n_embd, n_ff)
            ups = read_stack(file, f"{name}.ffn_up_exps", n, hp.n_embd, n_ff)
            self.gate_up = list(zip(gates, ups, strict=True))
        self.down = [(t,) for t in read_stack(file, f"{name}.ffn_down_exps", n, n_ff, hp.n_embd)]
        scales = f"{name}.ffn_down_exps.scale"
        self.scales = Tensor.of(file.floats(scales, n)[:, None]) if scales in file else None
        # A shared expert sees every token.
        self.shared = FeedForward(hp, layer, n_shared * n_ff, "_shexp") if n_shared > 0 else None

    def __call__(self, ops: Ops, x: Activation, route_by: Activation | None = None) -> Activation:
        logits = self.router(ops, x if route_by is None else route_by)  # [T, n_experts]
        chosen, weights = ops.route(logits, self.bias, self.routing)  # [T, U] each
        which, weights = chosen.reshape(-1), weights.reshape(-1, 1)

        inputs = ops.copy(x[:, None].broadcast_to(*chosen.shape, x.shape[1]))
        inputs = inputs.reshape(len(which), -1)  # [T * U, E]
        if self.weigh_inputs:
            ops.mul(inputs, weights)
        gate, up = ops.matmul_each(inputs, self.gate_up, which)  # [T * U, F] each
        (outputs,) = ops.matmul_each(
            (ops.geglu if self.gelu else ops.swiglu)(gate, up), self.down, which
        )
        if self.scales:
            ops.mul(outputs, ops.get_rows(self.scales, which))
        if not self.weigh_inputs:
            ops.mul(outputs, weights)

        best, *others = outputs.reshape(*chosen.shape, -1).swapaxes(0, 1)  # [T, E] each
        total = ops.copy(best)
        for output in others:
            ops.add(total, output)
        if self.shared:
            ops.add(total, self.shared(ops, x))
        return total


def _routing(hp: Hyperparameters, layer: int, n_experts: int) -> Routing:
    n_used = hp.of_layer("expert_used_count", layer)
    n_groups = max(hp.get("expert_group_count", int, 1), 1)
    n_groups_used = hp.count("expert_group_used_count") if n_groups > 1 else 1
    group_size, remainder = divmod(n_experts, n_groups)
    if (
        n_experts > MAX_EXPERTS
        or remainder
        or n_groups_used > n_groups
        or n_used > n_groups_used * group_size
    ):
        raise ModelError(
            f"{n_used} of {n_experts} experts cannot come from {n_groups_used} of {n_groups} "
            f"groups, or they exceed the limit of {MAX_EXPERTS}"
        )
    return Routing(n_used, n_groups=n_groups, n_groups_used=n_groups_used)
