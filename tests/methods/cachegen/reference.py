"""The documented stream in plain Python, sharing nothing with the kernels."""

from bisect import bisect_right


def encode_stream(symbols, cdfs):
    state, emitted = 1 << 24, []
    for symbol, cdf in reversed(list(zip(symbols, cdfs, strict=True))):
        frequency = cdf[symbol + 1] - cdf[symbol]
        while state >= frequency * 65536:
            state, byte = divmod(state, 256)
            emitted.append(byte)
        state = state // frequency * 65536 + state % frequency + cdf[symbol]
    return state.to_bytes(4, "big") + bytes(reversed(emitted))


def decode_stream(data, cdfs):
    state, rest, symbols = int.from_bytes(data[:4], "big"), list(data[4:]), []
    for cdf in cdfs:
        high, slot = divmod(state, 65536)
        symbols.append(bisect_right(cdf, slot) - 1)
        state = (cdf[symbols[-1] + 1] - cdf[symbols[-1]]) * high + slot - cdf[symbols[-1]]
        while state < 1 << 24:
            state = state * 256 + rest.pop(0)
    assert state == 1 << 24 and not rest
    return symbols


def stream_places(shape, segment, width):
    """For each stream, its (plane, token, channel) in order."""
    planes, tokens, channels = shape
    return [
        [(plane, t, c) for t in range(first, min(first + segment, tokens)) for c in range(lane, channels, width)]
        for plane in range(planes)
        for first in range(0, tokens, segment)
        for lane in range(width)
    ]


def released_table(symbols, alphabet):
    below = [sum(symbol < edge for symbol in symbols) for edge in range(alphabet)]
    return [(65535 - alphabet) * count // len(symbols) + edge for edge, count in enumerate(below)] + [65536]
