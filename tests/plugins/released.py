"""A plugin for each seam, written against the first release's interface. Never edit it: it must keep working."""

from dataclasses import dataclass

from harness import Method, Seam


@dataclass
class WindowVotes(Method):
    name = "released_keep"
    seams = frozenset({Seam.KEEP})
    budget: int = 24

    def start(self, job):
        from harness.engine import Keeper

        budget = self.budget

        class Votes(Keeper):
            observed = 4

            def cut(self, row):
                return len(row.request.prompt) - 3

            def keep(self, view):
                group = len(view.queries) // len(view.keys)
                logits = view.queries[:, -4:] @ view.keys.repeat_interleave(group, 0).mT * view.scale
                if view.bias is not None:
                    logits = logits + view.bias
                view.row.mark_active(view.keys.shape[1] > budget)
                view.row.figures["last_layer"] = view.layer
                votes = logits.softmax(-1).sum(1)
                return votes.argsort(descending=True, stable=True)[:, :budget].sort().values

        return Votes()


@dataclass
class Remembered(Method):
    name = "released_context"
    seams = frozenset({Seam.CONTEXT})

    def start(self, job):
        from harness.engine import ContextSource

        class Blocks(ContextSource):
            def prepare(self, batch):
                self.blocks = [batch.engine.encode(row.request.prompt[: row.reusable]) for row in batch.rows]

            def load_context(self, batch, row):
                block = self.blocks[row.index]
                if batch.transport is None:
                    batch.store.adopt(row.index, block[:5])
                    batch.store.adopt(row.index, block[5:])
                else:
                    batch.transport.deliver(batch.transport.pack(block, row.request.prompt[: len(block)]), batch, row)
                row.figures["loaded"] = batch.store.length(row.index)
                row.figures["loaded_bytes"] = batch.store.nbytes(row.index)
                row.skip(len(block))

            def finish(self, batch):
                for row in batch.rows:
                    row.figures["exported"] = len(batch.store.export(row.index))

        return Blocks()


@dataclass
class Halves(Method):
    name = "released_transport"
    seams = frozenset({Seam.TRANSPORT})

    def start(self, job):
        from safetensors.torch import load, save

        from harness.engine import KVBlock, Transport

        class Rounded(Transport):
            def pack(self, block, token_ids):
                return save({"keys": block.keys.round().half(), "values": block.values.half(), "at": block.positions})

            def deliver(self, payload, batch, row):
                parts = load(payload)
                batch.store.adopt(row.index, KVBlock(parts["keys"], parts["values"], parts["at"]))
                batch.modelled_s += 0.001
                row.figures["next_position"] = batch.store.next_position(row.index)

        return Rounded()


@dataclass
class Repeats(Method):
    name = "released_propose"
    seams = frozenset({Seam.PROPOSE})
    lossless = True

    def start(self, job):
        from harness.engine import Draft, Proposer

        class Repeater(Proposer):
            def propose(self, batch, rows):
                return [Draft(row.output[-1:] * 2 + list(row.request.prompt[:1])) for row in rows]

            def observe(self, batch, verdicts, draft_s, verify_s):
                for verdict in verdicts:
                    accepted, drafted = verdict.row.ratios.get("acceptance_rate", (0, 0))
                    verdict.row.ratios["acceptance_rate"] = (accepted + verdict.accepted, drafted + verdict.drafted)

        return Repeater()


@dataclass
class Counted(Method):
    name = "released_weights"
    seams = frozenset({Seam.WEIGHTS})
    lossless = True

    def start(self, job):
        from harness.engine import ExpertSource

        layers = job.engine.expert_layers

        class Resident(ExpertSource):
            def prepare(self, batch):
                self.uses = self.tokens = self.logits = 0

            def before_pass(self, current):
                self.tokens += sum(len(feed.tokens) for feed in current.feeds) * (current.stage == "decode")

            def run_experts(self, layer, routing):
                for expert in reversed(routing.experts):
                    routing.run(expert, layers[layer].weights(expert))
                    self.uses += int((routing.choices == expert).sum())

            def after_pass(self, current):
                self.logits += len(current.logits) + len(current.hidden[current.spans[0]])

            def finish(self, batch):
                for row in batch.rows:
                    row.figures |= {"uses": self.uses, "decoded": self.tokens, "logits": self.logits}

        return Resident()
