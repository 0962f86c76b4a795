"""Where llama.cpp used to differ from the pinned version. These still count as failures.

Each was seen in conda-forge's CPU builds 9222, 6191 or 5649. A new fault must not pass for one of
them, so a difference is known by its symptom, its step and the values that came back. Wrong logits
all look alike, so those also need an example golden to be off by just what the old builds gave.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from refengine.oracle.formats.scenario import Scenario

from .results import Result
from .symptoms import size_of
from .wrong_step import WrongStep

_ALL, _BEFORE_9222 = "9222, 6191 and 5649", "6191 and 5649"


@dataclass(frozen=True, eq=False)
class Difference:
    name: str
    builds: str
    meaning: str
    fits: Callable[[WrongStep], object]
    examples: Mapping[str, float] = field(default_factory=dict)  # goldens, and their NMSE

    @property
    def title(self) -> str:
        return f"as in older llama.cpp (seen in {self.builds}), {self.meaning}"


def differences_among(failures: Sequence[tuple[Result, Any]]) -> dict[str, Difference]:
    """By the name of each golden that shows one. A failure comes with its golden."""
    sizes = {result.name: size_of(result) for result, _ in failures}

    def is_confirmed(difference: Difference) -> bool:
        ratios = [(sizes[n] or 0) / size for n, size in difference.examples.items() if n in sizes]
        return all(0.88 < r < 1.12 for r in ratios) and (bool(ratios) or not difference.examples)

    confirmed, found = list(filter(is_confirmed, DIFFERENCES)), {}
    for result, golden in failures:
        if result.status != "failed":
            continue
        if isinstance(golden, Scenario):
            step = WrongStep(result, golden)
            difference = next((each for each in confirmed if each.fits(step)), None)
        else:
            difference = _of_kernel(result, golden)
        if difference:
            found[result.name] = difference
    return found


def _of_kernel(result: Result, case: Any) -> Difference | None:
    kind = getattr(case, "kernel", None), getattr(case, "type", None)
    if kind in (("matmul", "f16"), ("attention", "f16")) and 1e-9 < (size_of(result) or 0) < 1e-5:
        return _F16_ACTIVATIONS
    if kind == ("attention", "f32") and "fattn: unsupported K-type" in result.detail:
        return _F32_FLASH_ATTENTION
    return None


def _accepts_bad_batch(s: WrongStep) -> bool:
    return s.op == "decode" and s.values == "0 -1"


def _keeps_stale_position(s: WrongStep) -> bool:
    copies = [step for step in s.before if step.op == "seq_cp"]
    if s.op != "seq_rm" or not s.options.kv_unified or len(copies) < 2 or not s.pos_max:
        return False
    (seq, found, expected), last = s.pos_max, copies[-1]
    were_shared = any({c.seq_src, c.seq_dst} == {last.seq_src, last.seq_dst} for c in copies[:-1])
    return were_shared and seq == last.seq_dst and expected < found <= s.pos_max_before(seq)


def _loads_last_stream(s: WrongStep) -> bool:
    is_whole = s.op == "load" and s.step.seq is None and not s.step.cut
    if not is_whole or s.options.kv_unified or not s.pos_max:
        return False
    seq, found, _ = s.pos_max
    return found == -1 and seq < s.options.n_seq_max - 1


def _loads_all_of_a_partial_state(s: WrongStep) -> bool:
    if s.op != "load" or not s.step.partial or len(s.layout) > 1 or not s.pos_max:
        return False
    save = [step for step in s.before if step.op == "save" and step.name == s.step.name][-1]
    return bool(save.expect and save.expect.pos_max and s.pos_max[1] in save.expect.pos_max)


def _refuses_middle(s: WrongStep) -> bool:
    is_refused = s.op == "seq_rm" and s.values == "False True" and "recurrent" in s.layout
    return is_refused and 0 < s.step.p0 < s.step.p1 <= s.pos_max_before(s.step.seq)


def _miscounts_a_shift(s: WrongStep) -> bool:
    """Positions were kept in a set, so one went missing if a cell moved onto another's."""
    if s.op != "seq_add" or s.symptom != "positions":
        return False
    seq, found, expected = map(int, (s.values or "").split())
    is_narrower = found > expected if "pos_min" in s.said else found < expected
    return is_narrower and 0 < abs(s.step.delta) <= s.pos_max_before(seq) and s.is_one_stream


_F16_ACTIVATIONS = Difference(
    "f16-activations", _ALL, "F16 weights and attention round their activations to F16",
    lambda s: s.model.type == "f16" and s.symptom == "logits" and (s.size or 0) < 1e-5,
)  # fmt: skip
_F32_FLASH_ATTENTION = Difference(
    "f32-flash-attention", "5649", "flash attention aborts on F32 keys",
    lambda s: "fattn: unsupported K-type" in s.said and s.options.type_k == "f32",
)  # fmt: skip

# fmt: off
DIFFERENCES = [
    _F16_ACTIVATIONS,
    _F32_FLASH_ATTENTION,
    # Batches and sequences
    Difference(
        "unchecked-batch", "9222 and 6191",
        "a batch may go back in position, or name a sequence beyond n_seq_max",
        lambda s: _accepts_bad_batch(s) and (s.goes_back_within_batch or s.names_no_sequence),
    ),
    Difference(
        "gaps", "5649", "a batch may leave a gap in a sequence's positions",
        lambda s: _accepts_bad_batch(s) and s.leaves_a_gap and s.is_one_stream,
    ),
    Difference(
        "seq-cp-counts-twice", "9222 and 6191",
        "seq_cp onto cells that are already shared counts their positions twice",
        _keeps_stale_position,
    ),
    Difference(
        "recurrent-middle", _BEFORE_9222, "seq_rm of recurrent state refuses a range in the middle",
        _refuses_middle,
    ),
    Difference(
        "no-rollback", "9222", "lfm2 and nemotron_h cannot roll back, whatever n_rs_seq is",
        lambda s: s.is_of("lfm2", "lfm2moe", "nemotron_h", "nemotron_h_moe")
        and s.op == "seq_rm" and s.options.n_rs_seq and s.values == "False True",
    ),
    Difference(
        "seq-add-miscounts", "5649", "seq_add loses track of a sequence's first or last position",
        _miscounts_a_shift,
    ),
    # Saved state
    Difference(
        "last-stream-only", "9222 and 6191", "a whole state of several streams loads only the last",
        _loads_last_stream,
    ),
    Difference(
        "partial-ignored", "9222 and 6191", "a plain cache ignores the flag for a partial state",
        _loads_all_of_a_partial_state,
    ),
    Difference(
        "failed-load-keeps-cells", "9222", "a load that fails leaves its cells behind",
        lambda s: s.op == "load" and s.step.cut and s.pos_max and s.pos_max[2] == -1,
    ),
    Difference(
        "empty-load-crashes", "5649", "loading an empty sequence crashes",
        lambda s: s.op == "load" and "Segmentation" in s.said and s.before[0].op == "save",
    ),
    # Shifts
    Difference(
        "shift-bf16", _ALL, "a shift of a BF16 cache aborts",
        lambda s: s.shifts and s.options.type_k == "bf16" and s.crashed("ops.cpp", "fatal error"),
    ),
    Difference(
        "shift-part-of-a-head", "9222",
        "a shift of a quantized cache aborts if RoPE takes part of a head",
        lambda s: s.shifts and s.has_quantized_keys and s.crashed("ops.cpp", "not implemented")
        and any(row.rope and row.rope.n_rot < row.key_dim for row in s.rows),
    ),
    Difference(
        "shift-heads-of-96", "9222", "a shift of quantized heads of 96 crashes",
        lambda s: s.shifts and s.has_quantized_keys and s.crashed()
        and any(row.key_dim == 96 for row in s.rows),
    ),
    Difference(
        "shift-without-rope", _ALL, "a shift also rotates the layers that have no RoPE",
        lambda s: s.shifts and s.symptom == "logits" and (s.size or 0) < 0.05
        and any(not row.rope for row in s.rows) and not s.is_of("gpt2"),
        {"llama4/maverick": 2.2e-3, "llama4/shifts-unified-f32": 1.2e-2,
         "llama4/shifts-streams-f32": 1.2e-2, "smollm3/shifts-unified-f32": 3.7e-3,
         "smollm3/shifts-streams-f32": 3.7e-3},
    ),
    # Models
    Difference(
        "no-hadamard", _BEFORE_9222, "a quantized cache has no Hadamard rotation",
        lambda s: s.plain_logits and s.has_quantized_keys and (s.size or 0) < 0.06
        and s.is_of("llama") and all(row.key_dim % 64 == 0 for row in s.rows),
        {"types/cache-q4_0-head-64": 4.8e-2, "types/cache-iq4_nl-head-64": 3.7e-2},
    ),
    Difference(
        "gemma3-pattern", _ALL,
        "gemma3 may ignore its window's pattern, and crashes if every layer then slides",
        lambda s: s.is_of("gemma3") and s.is_first_decode and s.key("block_count") < 6
        and (s.crashed("Segmentation") or s.crashed("GGML_ASSERT(buffer)")),
    ),
    Difference(
        "gemma3-soft-capping", _BEFORE_9222, "gemma3 ignores final_logit_softcapping",
        lambda s: s.is_of("gemma3") and s.plain_logits and s.key("final_logit_softcapping"),
        {"gemma3/as-released": 1.4e-2},
    ),
    Difference(
        "gpt-oss-rope-base", "6191", "gpt-oss ignores rope.freq_base_swa",
        lambda s: s.is_of("gpt-oss") and s.plain_logits and s.key("rope.freq_base_swa"),
        {"gpt-oss/state-unified-f32": 0.14, "gpt-oss/state-streams-f32": 0.14},
    ),
    Difference(
        "deepseek2-temperature", "6191", "deepseek2 ignores attention.temperature_scale",
        lambda s: s.is_of("deepseek2") and s.plain_logits and s.key("attention.temperature_scale"),
        {"deepseek2/temperature": 4.1e-2},
    ),
    Difference(
        "deepseek2-expert-groups", "6191", "deepseek2 ignores expert_group_count",
        lambda s: s.is_of("deepseek2") and s.symptom == "logits" and s.key("expert_group_count"),
        {"deepseek2/v3-routing": 1.1},
    ),
    Difference(
        "ssm-groups", "6191", "Mamba-2 layers are wrong with more than one group",
        lambda s: s.is_of("mamba2", "falcon-h1", "granitehybrid") and s.plain_logits
        and s.key("ssm.group_count") > 1,
        {"mamba2/failures-streams-f32": 0.35, "mamba2/failures-unified-f32": 0.35,
         "falcon-h1/failures-unified-f32": 0.13, "granitehybrid/failures-unified-f32": 8.1e-2},
    ),
    Difference(
        "lfm2-streams", "6191", "lfm2 aborts with a stream for each sequence",
        lambda s: s.is_of("lfm2") and not s.is_one_stream and s.crashed("ubatch.seq_id"),
    ),
    # Files that it refuses
    Difference(
        "mamba2-heads", "9222", "mamba2 takes its heads from attention.head_count",
        lambda s: s.is_of("mamba2") and s.refused("ssm_in.weight' has wrong shape"),
    ),
    Difference(
        "deepseek2-yarn-key", "5649", "deepseek2 needs rope.scaling.yarn_log_multiplier",
        lambda s: s.refused("key not found in model: deepseek2.rope.scaling.yarn_log_multiplier"),
    ),
    Difference(
        "glm4-biases", _BEFORE_9222, "glm4 takes its Q bias to be as wide as the embedding",
        lambda s: s.is_of("glm4") and s.refused("attn_q.bias' has wrong shape"),
    ),
    Difference(
        "no-fused-qkv", _BEFORE_9222, "llama's Q, K and V cannot be one tensor",
        lambda s: s.refused("missing tensor 'blk.0.attn_q.weight'")
        and "attn_qkv.weight" in s.model.optional_tensors,
    ),
    Difference(
        "no-scales", _ALL, "some tensors with FP8's scales are unknown",
        lambda s: s.refused("wrong number of tensors")
        and {"attn_k.k_scale", "per_layer_token_embd.scale"} & {*s.model.optional_tensors},
    ),
    Difference(
        "no-joined-projections", "9222", "qwen35's projections cannot be joined in one tensor",
        lambda s: s.refused("missing tensor 'blk.0.ssm_beta.weight'")
        and "attn_qkv_gate.weight" in s.model.optional_tensors,
    ),
    Difference(
        "newer-types", _ALL, "the newest weight types are unknown",
        lambda s: s.refused("has invalid ggml type")
        and s.model.type in ("mxfp4", "nvfp4", "q1_0", "q2_0", "f8_e4m3"),
    ),
]
# fmt: on
