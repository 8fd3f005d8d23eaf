import torch

from harness.engine import KVBlock
from methods.cachegen import CacheGen
from methods.cachegen.codecs.codec import ModelCard
from methods.cachegen.coder import Coder
from methods.cachegen.entropy.rans import Layout, Tables

TWO_LAYERS = ModelCard("two-layers", layers=2, heads=2, key_size=6, value_size=3)


def coder_for(codec="released", model=TWO_LAYERS, device="cpu", **knobs):
    return Coder(model, CacheGen(codec, **knobs), torch.device(device))


def random_block(tokens, model=TWO_LAYERS, seed=0):
    """Its keys have a zero channel and a constant one; its values, a zero token."""
    generator = torch.Generator().manual_seed(seed)
    keys, values = (
        torch.randn(model.layers, model.heads, tokens, size, generator=generator)
        for size in (model.key_size, model.value_size)
    )
    keys[:, 0, :, 0], keys[:, 0, :, 1], values[:, :, tokens // 2] = 0, 7.5, 0
    return KVBlock(keys, values, torch.arange(tokens) + 5)


def joined(block):
    return torch.cat([block.keys, block.values], dim=3)


def random_symbols(shape, segment, width, alphabet=40, seed=0, device="cpu"):
    """A layout whose tables run from flat to nearly certain, and symbols that ignore them."""
    generator = torch.Generator().manual_seed(seed)
    counts = (torch.rand(5, alphabet, generator=generator) ** torch.tensor([[0], [1], [4], [30], [999]]) * 1000).long()
    counts[:, 0] += 1000 * alphabet - counts.sum(dim=1)
    channel_tables = torch.randint(5, (shape[0], shape[2]), generator=generator)
    shifts = torch.randint(-2, 3, shape[:2], generator=generator)
    tables = Tables.from_counts(counts.to(device), 1000 * alphabet)
    layout = Layout(tables, channel_tables.to(device), shifts.to(device), segment, width)
    return layout, torch.randint(alphabet, shape, generator=generator).to(device)


def decoded_symbols(layout, data, lengths):
    return layout.decode(data, lengths, data.new_zeros(layout.shape[0]), data.new_ones(layout.shape[:2])).long()
