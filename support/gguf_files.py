"""GGUF files that have a header and a few tensors, but hold no model."""

import gguf
import numpy as np


def write_stub(path, kind="model", title=None, parts=1, tokens=()):
    """Returns the paths of its parts. It has a tensor for each, whose values count up from the part's number."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, "clip" if kind == "mmproj" else "llama", split_max_tensors=int(parts > 1))
    writer.add_type(kind)
    writer.add_name(title or "")
    writer.add_token_list(tokens) if tokens else None
    for number in range(parts):
        writer.add_tensor(f"blk.{number}.ffn_up.weight", np.arange(64, dtype=np.float32).reshape(2, 32) + number + 0.1)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)
