"""CacheBlend on the engine's CONTEXT seam: what is stored, what is timed, and what is reported."""

from collections import OrderedDict
from fractions import Fraction

from harness.engine import Batch, ContextSource, Feed, KVStore, Row, rotations
from harness.runner.job import Job
from methods.cacheblend.blending import Blender, Layers
from methods.cacheblend.chunks import Chunker
from methods.cacheblend.knobs import Knobs

_Key = tuple[int, tuple[int, ...]]  # a rotary regime, and a chunk's tokens
_Content = Layers | bytes  # at the positions from 0; bytes are a transport's payload


class BlendedContext(ContextSource):
    needs_whole_rows = False

    def __init__(self, knobs: Knobs, job: Job) -> None:
        self._knobs, self._prompter, self._prefill_chunk = knobs, job.prompter, job.point.workload.prefill_chunk
        self._chunker = Chunker(job.source.tokenizer, knobs.separator, knobs.chunk_size)
        self._stored: OrderedDict[_Key, _Content] = OrderedDict()  # least recently used first
        self._used_bytes = 0
        self._chunks: dict[Row, dict[range, _Key]] = {}

    def reset(self) -> None:
        self._stored.clear()
        self._used_bytes = 0

    def prepare(self, batch: Batch) -> None:
        self._chunks = {row: self._find_chunks(batch, row) for row in batch.rows}
        for row, chunks in self._chunks.items():
            rotations(batch.engine, row.text_length)  # found by running the model, which must not be timed
            if self._knobs.precompute:
                self._report_hits(row)
                for key in chunks.values():
                    self._encode_alone(key, batch, row)

    def load_context(self, batch: Batch, row: Row) -> None:
        chunks, tokens = self._chunks[row], row.request.prompt[: row.reusable]
        if not self._knobs.precompute:
            self._report_hits(row)
        # A keeper may need the queries of the context's last tokens, and then a chunk is used only in part.
        found = {span: key for span, key in chunks.items() if key in self._stored}
        loaded = [(self._load(key, batch, row), span[: len(tokens) - span.start]) for span, key in found.items()]
        stored_count = sum(len(span) for _, span in loaded)
        recomputed = int(stored_count * Fraction(str(self._knobs.recompute_ratio)))
        self._report(row, stored_count - recomputed, recomputed)
        if not tokens:
            return
        blender, reused = Blender(batch.engine, row.text_length, self._prefill_chunk), None
        if recomputed < stored_count:
            layer = min(self._knobs.check_layer, batch.engine.layers - 1)
            reused = blender.steadiest(tokens, blender.placed(loaded), layer, stored_count - recomputed)
        context = blender.completed(tokens, reused)
        batch.store.restore(row.index, context, len(tokens))
        row.skip(len(tokens))
        for span, key in chunks.items():
            if not self._knobs.precompute and key not in self._stored and span.stop <= len(tokens):
                scratch = blender.new_store(len(span))
                scratch.restore(0, blender.taken_out(context, span), len(span))
                self._put(key, scratch, batch)

    def finish(self, batch: Batch) -> None:
        for row in batch.rows:
            row.figures["cache_used_bytes"] = self._used_bytes

    def _find_chunks(self, batch: Batch, row: Row) -> dict[range, _Key]:
        context, regime = row.request.prompt[: row.request.context_length], batch.engine.rotary_regime(row.text_length)
        spans = self._chunker(context, self._prompter.context_start(row.request))
        return {span: (regime, tuple(context[span.start : span.stop])) for span in spans if span.start < row.reusable}

    def _encode_alone(self, key: _Key, batch: Batch, row: Row) -> None:
        if key in self._stored:
            self._stored.move_to_end(key)
            return
        _, tokens = key
        scratch = batch.engine.new_store([len(tokens)], text_lengths=[row.text_length])
        batch.engine.forward(scratch, [Feed(0, tokens)])
        self._put(key, scratch, batch)

    def _put(self, key: _Key, scratch: KVStore, batch: Batch) -> None:
        if batch.transport is None:
            self._stored[key] = _layers_of(scratch, 0, batch)
        else:
            self._stored[key] = batch.transport.pack(scratch.export(0), key[1])
        self._used_bytes += _nbytes(self._stored[key])
        while self._used_bytes > self._knobs.budget_bytes:
            self._used_bytes -= _nbytes(self._stored.popitem(last=False)[1])

    def _load(self, key: _Key, batch: Batch, row: Row) -> Layers:
        """The row must be empty: a transport delivers into it."""
        self._stored.move_to_end(key)
        if not isinstance(content := self._stored[key], bytes):
            return content
        assert batch.transport is not None
        batch.transport.deliver(content, batch, row)
        layers = _layers_of(batch.store, row.index, batch)
        batch.store.rollback(row.index, batch.store.length(row.index))
        return layers

    def _report_hits(self, row: Row) -> None:
        if chunks := self._chunks[row]:
            hits = sum(len(span) for span, key in chunks.items() if key in self._stored)
            row.ratios["context_hit_rate"] = (hits, sum(map(len, chunks)))

    @staticmethod
    def _report(row: Row, reused: int, recomputed: int) -> None:
        row.mark_active(reused > 0)
        row.figures |= {"reused_tokens": reused, "recomputed_tokens": recomputed}
        row.ratios["reuse_rate"] = (reused, len(row.request.prompt))


def _layers_of(store: KVStore, row: int, batch: Batch) -> Layers:
    return [store.read(row, layer) for layer in range(batch.engine.layers)]


def _nbytes(content: _Content) -> int:
    if isinstance(content, bytes):
        return len(content)
    return sum(layer.keys.nbytes + layer.values.nbytes + layer.positions.nbytes for layer in content)
