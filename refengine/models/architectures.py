"""The architectures, by their names in GGUF."""

from refengine.errors import ModelError
from refengine.memory.layout import Layout, RecurrentShape
from refengine.weights.gguf_file import GgufFile

from .decoder import Decoder
from .deepseek2 import Deepseek2
from .deepseek32 import Deepseek32
from .dots3note import Dots3Note
from .gemma3 import Gemma3
from .gemma4 import Gemma4
from .hyperparameters import Hyperparameters
from .lfm2 import Lfm2
from .llama import Llama
from .llama4 import Llama4
from .mamba import Mamba
from .mamba2 import Mamba2
from .qwen3 import Qwen3

ARCHITECTURES: dict[str, type[Decoder]] = {
    "llama": Llama,
    "qwen3": Qwen3,
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "llama4": Llama4,
    "deepseek2": Deepseek2,
    "deepseek32": Deepseek32,
    "dots3note": Dots3Note,
    "mamba": Mamba,
    "mamba2": Mamba2,
    "lfm2": Lfm2,
}
_RWKV = "rwkv6", "rwkv6qwen2", "rwkv7", "arwkv7"  # we know their memory, and cannot run them


def architecture_of(file: GgufFile) -> type[Decoder]:
    if (name := file.get("general.architecture", str)) not in ARCHITECTURES:
        known = ", ".join(ARCHITECTURES)
        raise ModelError(f"the architecture {name!r} is not implemented (these are: {known})")
    return ARCHITECTURES[name]


def read_layout(file: GgufFile) -> Layout:
    if file.get("general.architecture", str) not in _RWKV:
        return architecture_of(file).memory(Hyperparameters(file))
    hp = Hyperparameters(file)
    recent = hp.count("token_shift_count", 2), hp.n_embd
    summary = hp.count("wkv.head_size"), hp.n_embd
    return {"recurrent": RecurrentShape(hp.layers, hp.n_layer, recent, summary)}
