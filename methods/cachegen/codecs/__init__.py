"""The codecs: a chunk of KV to arrays and back."""
