"""Every process-wide change that Spanwise makes to another library: who holds it, and when it ends.

Each entry names the context manager in this package that makes the change and undoes it, which is imported only when
it is first needed. The simulator is not in this list: it replaces the GPUs themselves, for the length of its block.
"""

from spanwise.patches.base import Patch

# Explicit copies between GPUs (`Tensor.to` and its kin, `torch.cuda.comm`, DataParallel) go through host memory.
# Held by a load, by each model on a machine with several GPUs until it is collected, and by `protect` until it ends.
safe_copies = Patch("tensor_copies:through_host")

# What a model's own code needs: stand-ins for flash_attn and xformers, and transformers 4's conventions.
# Held while such a model is planned or loaded, by the model until it is collected, and by `protect` until it ends.
own_code_support = Patch("own_code:supporting")

# Gradient checkpointing runs a block again with the guard, the settings and the random state of its first run.
# Held by each call of a model with gradients enabled, until it returns.
same_recomputation = Patch("recomputation:as_first_run")

# `from_pretrained` stops before accelerate's dispatch. Held by a load, until it returns.
no_dispatch = Patch("weight_loading:without_dispatch")

# `from_pretrained` reads safetensors files instead of mapping them. Held by a load to the CPU, until it returns.
no_mmap = Patch("weight_loading:without_mmap")

# `from_pretrained` leaves out the quantized weights of other ranks, and the shards that hold only an MTP head.
# Held by a load that has either, until it returns.
skip_weights = Patch("weight_loading:skipping")

# `from_pretrained` leaves the packed layers to Spanwise. Held by the load of a model that has any, until it returns.
divert_weights = Patch("weight_loading:diverting")

# `from_pretrained` tells which weights it didn't find, and which tensors it didn't use.
# Held by a load, until it returns.
record_keys = Patch("weight_loading:recording_keys")

# `from_pretrained` doesn't look for an adapter beside the weights. Held by a load that has one, until it returns.
no_adapter_lookup = Patch("adapter_targets:without_lookup")

# PEFT expands the packed experts that an adapter targets. Held by each model that has any, until it is collected.
experts_for_adapters = Patch("adapter_targets:unpacking_experts")

# PEFT expands the packed layers that it is to train whole, and saves no packed head with an adapter.
# Held by each model that has any, until it is collected.
layers_for_training = Patch("adapter_targets:unpacking_trained_layers")

# SDPA doesn't choose cuDNN's kernel, unless the program has asked for that. Held by each call of a model on a GPU.
no_cudnn_attention = Patch("attention:without_cudnn")

# transformers' attention functions are offered keys that are still in their pages, and masks that aren't made yet.
# Held by each engine that batches, until it is collected.
attention_on_pages = Patch("attention:reading_pages")

# The progress of `from_pretrained` goes to a callback. Held by the engine's worker, until the model is loaded.
loading_progress = Patch("weight_loading:reporting_progress")

# Triton kernels do nothing when they are given fake tensors. Held by the planner, for each trace.
no_triton_on_fake_tensors = Patch("triton_launch:skipping_fake_tensors")

# A program's `from_pretrained`, `dispatch_model`, `.cuda()` and accelerate's offloading go through Spanwise.
# Held by `protect` until it ends, and by `spanwise run` until the program exits.
intercept_loading = Patch("model_loading:intercepting")

# A callback runs before accelerate, PEFT or `load_adapter` reads a file of weights. Held as `intercept_loading` is.
before_reading_weights = Patch("model_loading:watching_files")

# A callback runs before a class's constructor. Held by a protected program's plain `from_pretrained`, until it returns.
before_building = Patch("model_loading:watching_construction")

# A program's own ops on tensors from different GPUs are repaired, in each of its threads.
# Held by `protect` until it ends, and by `spanwise run` until the program exits.
repair_script_ops = Patch("script_ops:repairing")

# NCCL copies through host memory, and `torch.cuda.can_device_access_peer` says no.
# Held by `protect` until it ends, and by `spanwise run` until the program exits.
no_peer_access = Patch("nccl:without_peer_copies")

# A callback runs as an optimizer is made, and before a backward pass.
# Held by `protect` until it ends, and by `spanwise run` until the program exits.
before_training = Patch("training_calls:watching")

# The libraries' warnings and log messages are hidden.
# Held by the planner for each trace and, without --debug, by `spanwise plan` and by Spanwise's own child processes.
quiet_libraries = Patch("library_logs:silenced")

# bitsandbytes doesn't log each cast of its inputs. Held from the first load until the process exits.
no_casting_notice = Patch("library_logs:without_casting_notice")

# A callback runs after a module's first import. Held by `spanwise run`, until that import.
after_import = Patch("interpreter:calling_after_import")

# A callback runs after the traceback of an exception that ends any thread. Held by `spanwise run`, until it exits.
after_traceback = Patch("interpreter:calling_after_traceback")
