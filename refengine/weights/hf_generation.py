"""How a checkpoint asks to be sampled, and where its texts end, as GGUF metadata."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, Field

from .hf_config import Config, read_json
from .sequences import TRANSFORMERS_SEQUENCE

_Count = Annotated[int, Field(ge=-1, lt=2**31)]
_Number = Annotated[float, Field(ge=0, le=1e9)]

# What transformers takes for an option that a checkpoint which samples leaves out.
_TRANSFORMERS_DEFAULTS = {"temp": 1.0, "top_k": 50, "top_p": 1.0, "min_p": 0.0}

# Ways of choosing tokens that we lack, each with the value that turns it off besides null and [].
UNIMPLEMENTED: dict[str, Any] = {
    **dict.fromkeys(("num_beams", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("min_length", "min_new_tokens", "epsilon_cutoff", "eta_cutoff"), 0),
    **dict.fromkeys(("penalty_alpha", "token_healing", "force_bos_token_to_be_generated"), 0),
    **dict.fromkeys(("bad_words_ids", "begin_suppress_tokens", "sequence_bias", "stop_strings")),
    **dict.fromkeys(("force_words_ids", "constraints", "forced_bos_token_id", "top_h")),
    **dict.fromkeys(("dola_layers", "watermarking_config", "exponential_decay_length_penalty")),
}


class GenerationConfig(BaseModel, extra="allow"):
    do_sample: bool | None = None
    eos_token_id: int | list[int] | None = None
    suppress_tokens: list[int] | None = None
    typical_p: _Number | None = None

    # These have their names under general.sampling, by which upstream's converter reads them too.
    temp: _Number | None = Field(None, alias="temperature")
    top_k: _Count | None = None
    top_p: _Number | None = None
    min_p: _Number | None = None
    penalty_repeat: _Number | None = Field(
        None, validation_alias=AliasChoices("penalty_repeat", "repetition_penalty")
    )
    penalty_last_n: _Count | None = None
    xtc_probability: _Number | None = None
    xtc_threshold: _Number | None = None
    mirostat: _Count | None = None
    sequence: str | None = None

    def sampling(self, n_ctx: int) -> dict[str, Any]:
        """Empty if the checkpoint states no preference, which leaves llama.cpp's defaults."""
        others = {"do_sample", "eos_token_id", "suppress_tokens", "typical_p"}
        keys = self.model_dump(include=set(type(self).model_fields) - others, exclude_none=True)
        if self.do_sample is False:
            keys["temp"] = 0.0
        elif self.do_sample or self.typical_p is not None or keys.keys() & _TRANSFORMERS_DEFAULTS:
            keys = _TRANSFORMERS_DEFAULTS | {"sequence": TRANSFORMERS_SEQUENCE} | keys
        if self.penalty_repeat not in (None, 1):
            # transformers looks all the way back. To upstream -1 means not at all.
            keys.setdefault("penalty_last_n", n_ctx)
        return keys

    def unimplemented(self) -> list[str]:
        given = self.model_extra or {}
        return [key for key, off in UNIMPLEMENTED.items() if given.get(key) not in (None, off, [])]


def generation_metadata(folder: Path, config: Config, eos: int | None) -> dict[str, Any]:
    """eos: the tokenizer's, which ends generation in any case."""
    # Older checkpoints have no such file, and its keys in config.json.
    path = folder / "generation_config.json"
    asked = read_json(path if path.exists() else folder / "config.json", GenerationConfig)

    def ids(*given: int | list[int] | None) -> list[int]:
        """Those of the first that is given. An id beyond the vocabulary is never drawn."""
        listed = next((each for each in given if each is not None), [])
        listed = [listed] if isinstance(listed, int) else listed
        return [id for id in listed if 0 <= id < config.vocab_size]

    sampling = asked.sampling(config.max_position_embeddings)
    metadata = {f"general.sampling.{key}": value for key, value in sampling.items()}
    if asked.typical_p not in (None, 1) and asked.do_sample is not False:
        metadata["refengine.sampling.typical_p"] = asked.typical_p
    endings = ids(asked.eos_token_id, config.eos_token_id)
    lists = {
        # A preference does not stop a conversion. Generation names it, if it is relied on.
        "refengine.sampling.unimplemented": asked.unimplemented(),
        "refengine.end_of_generation": [id for id in endings if id != eos],
        "tokenizer.ggml.suppress_tokens": ids(asked.suppress_tokens),
    }
    return metadata | {key: values for key, values in lists.items() if values}
