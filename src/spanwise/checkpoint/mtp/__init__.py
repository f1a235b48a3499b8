"""A checkpoint's multi-token-prediction (MTP) head, which drafts tokens for speculative decoding."""
