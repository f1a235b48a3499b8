"""The draft model of speculative decoding."""

from dataclasses import replace

from spanwise.checkpoint.assistant import is_assistant, require_its_target
from spanwise.checkpoint.model import Checkpoint, read_checkpoint
from spanwise.checkpoint.processor import tokenizer_of
from spanwise.checkpoint.source import access_options
from spanwise.config import MTP, NGRAM, NO_SPECULATION, LoadOptions
from spanwise.findings import SpanwiseError, refusal


def read_draft(target: Checkpoint, context: int, dtype: str = "auto") -> Checkpoint:
    """It takes those of the target's options that say how to run on this machine, and an assistant its `dtype`."""
    given, name = target.options, target.options.draft_model
    assert name
    options = LoadOptions(
        images=0,
        dtype=given.dtype,
        trust_remote_code=given.trust_remote_code,
        enforce_eager=given.enforce_eager,
        ignore_unread=given.ignore_unread,
        from_pretrained=access_options(given.hub),
    )
    try:
        draft = read_checkpoint(name, options)
    except SpanwiseError as error:
        about = f'--speculate takes "{NO_SPECULATION}", "{MTP}", "{NGRAM}" or a draft model: '
        raise SpanwiseError(*(replace(each, message=about + each.message) for each in error.findings)) from error
    if is_assistant(draft):
        require_its_target(target, draft)
        draft = draft.with_options(replace(draft.options, dtype=dtype, attention="sdpa"))
    context = min(context, draft.context_limit or context)
    return replace(draft, options=replace(draft.options, requested_context=context))


def require_same_tokens(target: Checkpoint, draft: Checkpoint) -> None:
    """Only added tokens may differ, since a draft that has one wrong is just not accepted."""
    if is_assistant(draft) and draft.processor is None:  # it takes the target's embeddings, and needs no tokenizer
        return
    own, other = (tokenizer_of(each.processor) for each in (target, draft))
    theirs, added = other.get_vocab(), own.get_added_vocab()
    differing = [
        token for token, number in own.get_vocab().items() if theirs.get(token) != number and token not in added
    ]
    if differing:
        message = f"the draft model {draft.name} has another tokenizer: {len(differing):,} tokens have other ids."
        raise refusal("speculation", message, f"a smaller model of the same family, or --speculate {NGRAM}")
