"""A tiny BERT in Hugging Face's layout, and upstream's embeddings."""

import json
import os
import string

import numpy as np
import tokenizers
from safetensors.numpy import save_file
from tokenizers import normalizers, pre_tokenizers, processors

from refengine.bench.upstream_runner import pinned_binding
from refengine.weights.convert import convert_folder

LETTERS = [*string.ascii_letters, *string.digits, *"éÉοδσς", "\u1112", "\u1161", "\u11ab"]
TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.punctuation, *"中文"]
TOKENS += [*LETTERS, *(f"##{letter}" for letter in LETTERS), "the", "play", "##ing", "cafe", "Café"]
WIDTH, N_HEAD, N_POSITIONS = 64, 4, 96
CONFIG = {"model_type": "bert", "vocab_size": len(TOKENS), "hidden_size": WIDTH}
CONFIG |= {"intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": N_HEAD}
CONFIG |= {"max_position_embeddings": N_POSITIONS}


def bert_weights(n_labels=0):
    shapes = {
        "embeddings.word_embeddings": (len(TOKENS), WIDTH),
        "embeddings.position_embeddings": (N_POSITIONS, WIDTH),
        "embeddings.token_type_embeddings": (2, WIDTH),
        "embeddings.LayerNorm": (WIDTH,),
        "pooler.dense": (WIDTH, WIDTH),
    }
    layer = {f"attention.self.{part}": (WIDTH, WIDTH) for part in ("query", "key", "value")}
    layer |= {"attention.output.dense": (WIDTH, WIDTH), "attention.output.LayerNorm": (WIDTH,)}
    layer |= {"intermediate.dense": (96, WIDTH), "output.dense": (WIDTH, 96)}
    layer |= {"output.LayerNorm": (WIDTH,)}
    shapes |= {f"encoder.layer.{i}.{name}": each for i in range(2) for name, each in layer.items()}
    shapes |= {"classifier": (n_labels, WIDTH)} if n_labels else {}
    rng, weights = np.random.default_rng(0), {}
    for name, shape in shapes.items():
        weights[f"{name}.weight"] = np.float32(rng.normal(len(shape) == 1, 0.125, shape))
        if not name.endswith("_embeddings"):
            weights[f"{name}.bias"] = np.float32(rng.normal(0, 0.1, shape[0]))
    return weights


def bert_tokenizer(**normalizer):
    vocab = {token: id for id, token in enumerate(TOKENS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocab, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer(**normalizer)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.add_special_tokens(TOKENS[:5])
    return tokenizer


def write_bert_folder(folder, n_labels=0, normalizer=None, **config):
    folder.mkdir(exist_ok=True)
    if n_labels:
        config["architectures"] = ["BertForSequenceClassification"]
        config["id2label"] = {i: f"LABEL_{i}" for i in range(n_labels)}
    (folder / "config.json").write_text(json.dumps(CONFIG | config))
    bert_tokenizer(**normalizer or {}).save(str(folder / "tokenizer.json"))
    save_file(bert_weights(n_labels), folder / "model.safetensors")
    return folder


def write_modules(folder, pooling, *more):
    """What sentence-transformers adds to a checkpoint."""
    kinds = "Transformer", "Pooling", *more
    modules = [
        {
            "name": str(i),
            "type": f"sentence_transformers.models.{kind}",
            "path": f"{i}_{kind}" if i else "",
        }
        for i, kind in enumerate(kinds)
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir(exist_ok=True)
    (folder / "1_Pooling" / "config.json").write_text(json.dumps(pooling))
    return folder


def write_settings(folder, files):
    """Add keys to a checkpoint's JSON files, given by name without the ending."""
    for name, keys in files.items():
        path = folder / f"{name}.json"
        path.parent.mkdir(exist_ok=True)
        before = json.loads(path.read_text()) if path.exists() else {}
        path.write_text(json.dumps(before | keys))
    return folder


def write_embedder_folder(folder, files=None, more=("Normalize",)):
    """A tiny BERT with mean pooling, as sentence-transformers saves one."""
    pooling = {"word_embedding_dimension": WIDTH, "pooling_mode_mean_tokens": True}
    return write_settings(write_modules(write_bert_folder(folder), pooling, *more), files or {})


def converted(folder, type="f32"):
    convert_folder(folder, path := folder / f"{type}.gguf", type)
    return path


def upstreams_embeddings(path, inputs, pooling):
    """In upstream's process: each input's result, not normalized. None is the file's pooling."""
    c, ffi = pinned_binding().c, pinned_binding().ffi
    model = c.llama_model_load_from_file(os.fsencode(path), c.llama_model_default_params())
    assert model
    params = c.llama_context_default_params()
    params.embeddings, params.n_ctx, params.n_threads, params.n_threads_batch = True, 512, 1, 1
    params.pooling_type = getattr(c, f"LLAMA_POOLING_TYPE_{(pooling or 'unspecified').upper()}")
    params.flash_attn_type = c.LLAMA_FLASH_ATTN_TYPE_DISABLED  # which would round more
    ctx = c.llama_init_from_model(model, params)
    assert ctx
    width = c.llama_model_n_embd_out(model)
    if c.llama_pooling_type(ctx) == c.LLAMA_POOLING_TYPE_RANK:
        width = c.llama_model_n_cls_out(model)
    results = []
    for ids in inputs:
        if memory := c.llama_get_memory(ctx):
            c.llama_memory_clear(memory, True)
        tokens = ffi.new("llama_token[]", ids)
        assert c.llama_decode(ctx, c.llama_batch_get_one(tokens, len(ids))) == 0
        if c.llama_pooling_type(ctx) == c.LLAMA_POOLING_TYPE_NONE:
            rows = [list(c.llama_get_embeddings_ith(ctx, i)[0:width]) for i in range(len(ids))]
        else:
            rows = list(c.llama_get_embeddings_seq(ctx, 0)[0:width])
        results.append(np.float32(rows))
    c.llama_free(ctx)
    c.llama_model_free(model)
    return results
