"""A mixture of experts: many feed-forward networks, of which each token visits a few."""

from collections.abc import Callable
from typing import Any

import numpy as np

from refengine.errors import ModelError
from refengine.kernels.formats import Tensor
from refengine.kernels.jit import Floats
from refengine.kernels.spec.experts import Routing

from ..hyperparameters import Hyperparameters
from ..ops import Activation, Ops, UbatchOps
from .basic import Linear, read_stack
from .lora import Lora

MAX_EXPERTS = 4096

SOFTMAX, SIGMOID, SQRT_SOFTPLUS = 1, 2, 4  # the values of the key expert_gating_func


def gating(hp: Hyperparameters, default: int = 0) -> dict[str, Any]:
    """The options of `Experts` that DeepSeek's files, and those like them, give as metadata."""
    function = hp.get("expert_gating_func", int, 0) or default
    known = SOFTMAX, SIGMOID, SQRT_SOFTPLUS
    hp.refuse(f"the expert gating function {function}", function not in known)
    return {
        "softmax": function == SOFTMAX,
        "sqrt_softplus": function == SQRT_SOFTPLUS,
        "normalize": hp.get("expert_weights_norm", bool, False),
        "scale": hp.get("expert_weights_scale", float, 1.0) or 1.0,
    }


class Stacks:
    """Each expert's own matrices for one input, with their scales and biases if the file has any.

    A name with several parts is one tensor whose rows are that many matrices.
    """

    def __init__(
        self, hp: Hyperparameters, n: int, n_in: int, n_out: int, parts: dict[str, int]
    ) -> None:
        file = hp.file
        stacks: list[list[Tensor]] = []
        self.scales: list[tuple[int, Tensor]] = []  # each with the number of its matrix
        self.biases: list[tuple[int, Floats]] = []
        self.loras: list[tuple[slice, Lora]] = []  # each with the numbers of its matrices
        for name, n_parts in parts.items():
            whole = read_stack(file, name, n, n_in, n_parts * n_out)
            file.ignore(f"{name}.input_scale")
            edges = range(0, n_parts * n_out + 1, n_out)
            if (lora := Lora(file, name, n_in, edges, n)).terms:
                self.loras.append((slice(len(stacks), len(stacks) + n_parts), lora))
            for start in edges[:-1]:
                if f"{name}.scale" in file:
                    scales = file.floats(f"{name}.scale", n)[:, None]
                    self.scales.append((len(stacks), Tensor.of(scales)))
                if f"{name}.bias" in file:
                    biases = file.floats(f"{name}.bias", n, n_parts * n_out)
                    self.biases.append((len(stacks), biases[:, start : start + n_out].copy()))
                stacks.append([Tensor(t.format, t.data[start : start + n_out]) for t in whole])
        self.by_expert = list(zip(*stacks, strict=True))

    def __call__(self, ops: Ops, x: Activation, experts: Activation) -> list[Activation]:
        results = ops.matmul_each(x, self.by_expert, experts)
        for i, scales in self.scales:
            ops.mul(results[i], ops.get_rows(scales, experts))
        for parts, lora in self.loras:
            lora.add(ops, x, results[parts], experts)
        for i, biases in self.biases:
            ops.add_rows(results[i], biases, experts)
        return results


class Experts:
    """Shapes in comments: U is how many experts a token uses.

    n_ff: an expert's width, if it is not expert_feed_forward_length.
    gated: whether an expert has a gate. Without one, `activation` takes one argument.
    weigh_inputs: whether the router's weights scale an expert's input, and not its result.
    routing: fields of `Routing`.
    """

    def __init__(
        self,
        hp: Hyperparameters,
        layer: int,
        n_ff: int = 0,
        activation: Callable[..., Activation] = Ops.swiglu,
        gated: bool = True,
        weigh_inputs: bool = False,
        **routing: Any,
    ) -> None:
        file, name, n = hp.file, f"blk.{layer}", hp.count("expert_count")
        self.activation, self.weigh_inputs = activation, weigh_inputs
        self.n_ff = n_ff = n_ff or hp.of_layer("expert_feed_forward_length", layer)
        self.routing = _routing(hp, layer, n)._replace(**routing)
        self.router = Linear(file, f"{name}.ffn_gate_inp", hp.n_embd, n)
        bias = f"{name}.exp_probs_b.bias"
        self.bias = file.floats(bias, n) if bias in file else np.zeros(n, np.float32)

        gate_up = {f"{name}.ffn_gate_exps": 1, f"{name}.ffn_up_exps": 1}
        if not gated:
            gate_up = {f"{name}.ffn_up_exps": 1}
        elif f"{name}.ffn_gate_up_exps.weight" in file:
            gate_up = {f"{name}.ffn_gate_up_exps": 2}
        self.gate_up = Stacks(hp, n, hp.n_embd, n_ff, gate_up)
        self.down = Stacks(hp, n, n_ff, hp.n_embd, {f"{name}.ffn_down_exps": 1})

    def __call__(
        self, ops: UbatchOps, x: Activation, route_by: Activation | None = None
    ) -> Activation:
        logits = self.router(ops, x if route_by is None else route_by)  # [T, n_experts]
        chosen, weights = self.route(ops, logits)  # [T, U] each
        which, inputs = chosen.reshape(-1), x
        if self.weigh_inputs:
            inputs = ops.repeat(x, chosen.shape[1])
            ops.mul(inputs, weights[..., None])
            inputs, weights = inputs.reshape(len(which), -1), ops.ones(*chosen.shape)
        products = self.gate_up(ops, inputs, which)  # [T * U, F] each
        (outputs,) = self.down(ops, self.activation(ops, *products), which)  # [T * U, E]
        return ops.weighted_sum(outputs.reshape(*chosen.shape, -1), weights)  # [T, E]

    def route(self, ops: UbatchOps, logits: Activation) -> tuple[Activation, Activation]:
        return ops.route(logits, self.bias, self.routing)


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
