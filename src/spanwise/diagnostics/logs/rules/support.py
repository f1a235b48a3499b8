"""Packages, permissions and architectures that a tool lacks."""

from spanwise.diagnostics.logs.rule import CERTAIN, GUESS, LIKELY, POSSIBLE, STRONG, Rule

RULES = (
    Rule(
        "package-missing",
        LIKELY,
        "a Python package isn't installed.",
        "no module named; no package metadata was found; packagenotfounderror; distribution was not found;"
        "failed to import module",
        not_at="warn|falling back|optional|skipping|better performance|named '?(?:transformers_modules"
        "|(?:transformers|torch|torchvision|vllm|peft|accelerate|huggingface_hub|diffusers|triton|trl"
        r"|numpy)\.)|named '?(?:django|flask|psycopg|mysql|selenium|pygame|tkinter|app\b|utils\b|src\b)",
        general=True,
    ),
    Rule(
        "package-missing",
        STRONG,
        "a Python package that the model needs isn't installed.",
        r"not found in your environment; requires accelerate(?! \d);"
        "requires (?:the )?(?:optimum|auto gptq|auto awq|autoawq|gptqmodel|torchao|compressed tensors);"
        "need to have sentencepiece; make sure you have sentencepiece; is required to read a tiktoken;"
        "at least one of tensorflow 2 0 or pytorch",
        not_at="warn",
        general=True,
    ),
    Rule(
        "package-missing",
        POSSIBLE,
        "a Python package isn't installed.",
        "please install; pip install; is not installed; not installed; to be installed; need to install;"
        "must be installed; is required",
        at="(?:import|modulenotfound|runtime|value|assertion)error:|exception:",
        not_at="upgrade|update|-u |version|>=|==|<=",
        when=("model",),
        general=True,
    ),
    Rule(
        "package-missing",
        STRONG,
        "a compiler, header or tool that builds kernels isn't installed.",
        "failed to find c compiler; python h no such file;"
        "cuda home (?:does not exist|environment variable is not set); ninja is required to load;"
        r"no working c compiler; invalidcxxcompiler; microsoft visual c 14 \d or greater is required;"
        "compiler cl is not found; no cmake (?:c|cxx|cuda) compiler could be found;"
        "cmake (?:c|cxx) compiler not set; cuda toolkit not found; could not find nvcc;"
        "nvcc (?:command |was )?not found; nvcc no such file; cannot find cuda home; cannot find a working triton;"
        "cannot find ptxas; cuda (?:runtime )?h no such file; command where cl returned;"
        r"no such file or directory (?:\w+ ){0,5}(?:nvcc|ninja|gcc|cmake|ffmpeg|ffprobe)\b;"
        "ffmpeg (?:was |is )?not (?:found|installed); gcc (?:command )?not found; cmake (?:command )?not found;"
        "could not find compiler set in; can t find rust compiler; could not find curl; cmake no such file;"
        "gcc no such file; gcc is not recognized as; nvcc is not recognized as; cmake is not recognized as",
        unless=("building-attention",),
        general=True,
        confirm="run the tool that the message names (gcc, nvcc, ninja) in the same shell.",
        fix="install it (build-essential, python3-dev, ninja or the CUDA toolkit, with CUDA_HOME set), or use "
        "a prebuilt wheel.",
    ),
    Rule(
        "package-missing",
        GUESS,
        "transformers finds no PyTorch.",
        "none of pytorch tensorflow",
    ),
    Rule(
        "package-missing",
        GUESS,
        "the message asks for a package.",
        "pip install; please install",
        at="(?:error|exception):.{0,600}install",
        not_at="could not install",
        when=("model",),
    ),
    Rule(
        "package-missing",
        POSSIBLE,
        "Triton couldn't compile its launcher, most often for lack of Python's headers.",
        "calledprocesserror command",
        at=r"gcc'.{0,200}(?:main|cuda_utils)\.c",
        confirm="the compiler's own message is above the traceback: Python.h means the headers, -lcuda the "
        "driver's library.",
        fix="install python3-dev for this Python, or put libcuda.so on LIBRARY_PATH.",
    ),
    Rule(
        "remote-code",
        CERTAIN,
        "the model comes with code of its own, and it wasn't allowed to run.",
        "requires you to execute (?:the|custom); contains custom code which must be executed;"
        "pass the argument trust remote code; set the option trust remote code;"
        "do you wish to run the custom code; consider setting trust remote code; set trust remote code true;"
        "requires? trust remote code; trust remote code (?:true )?(?:is )?(?:required|needed|must be);"
        "references the module class",
        not_at="dataset|not supported anymore",
    ),
    Rule(
        "remote-code",
        STRONG,
        "transformers doesn't have this tokenizer's class, which probably comes with the model.",
        "tokenizer class (?!(?:llama|codellama|gemma|qwen2|cohere|tokenizersbackend|gptneox|bloom"
        r"|nllb))\w+ does not exist",
        confirm="tokenizer_config.json has an auto_map. If it has none, the class belongs to another release of "
        "transformers.",
    ),
    Rule(
        "model-unsupported",
        STRONG,
        "this tool doesn't support the model's architecture, or this use of it.",
        r"architectures? (?:\w+ ){1,6}(?:is |are )?not (?:yet )?supported; unsupported (?:model )?architecture;"
        "has no transformers implementation; has no (?:vllm|sglang) implementation;"
        "is not compatible with (?:vllm|sglang); was supported in vllm until; for this kind of automodel;"
        r"unrecognized configuration class; cannot be run on engine; model does not support ... api\b;"
        "does not support (?:tools|generate|chat|embeddings?|thinking|insert|rerank|lora|pipeline parallel"
        r"|tensor parallel)\b; unsupported model (?:type|format);"
        r"model type (?:\w+ ){0,4}(?:is )?not (?:yet )?supported; unknown model type;"
        "pipeline parallelism is (?:not supported for this|only supported for);"
        "bpe pre tokenizer was not recognized; can not map tensor; is not compatible with generate;"
        "doesn t have a language model head; unknown projector type; no model architectures are specified;"
        "model is not supported; is not supported for (?:text generation|text2text); unknown architecture;"
        "isn t supported yet; does not have a tensor parallel plan; is not a chat model;"
        r"model does not support the \w+ task; model does not support endpoint; model does not support runner;"
        r"only supported for ... models but this model; not support(?:ed)? (?:this |the )?model\b;"
        r"unsupported model\b; is not for (?:chat|generate|embedding|rerank);"
        "is not compatible with gradient checkpointing; architecture is unsupported; does not support model type;"
        r"unsloth (?:\w+ ){1,10}not supported yet",
        not_at="quantiz|float16|flash|cuda arch|gpu arch|transformers ?==",
        when=("model",),
        unless=("unknown-type",),
        general=True,
    ),
    Rule(
        "model-unsupported",
        CERTAIN,
        "transformers' GGUF loader doesn't know the file's architecture.",
        "gguf model with architecture ... is not supported",
        confirm="`spanwise plan FILE.gguf` says whether Spanwise reads it, which has a loader of its own.",
        fix='spanwise.load("FILE.gguf"), which also keeps the weights packed; or use the safetensors release.',
    ),
    Rule(
        "model-unsupported",
        STRONG,
        "this tool doesn't support the model's architecture.",
        r"not supported; unsupported; not yet supported; not support\b",
        at=r"\bmodel:? \W?\w+(?:for(?:causallm|conditionalgeneration|\w{3,20}classification|maskedlm)"
        r"|model)\W? is not|unsupported \w{0,12}:? ?\W?\w+forcausallm|hf-to-gguf"
        r"|\bmodel:? \S{1,80} is not (?:yet )?supported",
        general=True,
    ),
)
