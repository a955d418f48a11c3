"""One exported program serves any number of rows and steps."""

import io

import pytest
import torch
from torch.export import Dim
from torch.nn import Embedding, Linear, Module, Sequential

from distseq import Ragged, nn


class OnTensors(Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, words, lengths, letters, word_lengths, same_lengths):
        output = self.model([Ragged(words, lengths), Ragged(Ragged(letters, word_lengths), same_lengths)])
        return output.flat if isinstance(output, Ragged) else output


class MaskedSum(Module):
    def forward(self, x, mask):
        return x + (x * mask[..., None]).sum(1, keepdim=True)


def batch(lengths):
    lengths = torch.tensor(lengths)
    word_lengths = (torch.arange(int(lengths.sum())) + 3) % 4
    letters = torch.randint(5, (int(word_lengths.sum()),))
    return torch.randint(5, word_lengths.shape), lengths, letters, word_lengths, lengths.clone()


def on_words(*layers):
    return Sequential(nn.SelectTable(0), Embedding(5, 4), *layers)


def tagger():
    words, join, out = Embedding(5, 4), nn.JoinTable(-1), Linear(8, 3)
    spelling = nn.MapReduce(Sequential(Embedding(5, 4), nn.Conv1d(4, 4, 3)), nn.FinalStates())
    dag = nn.DAG().connect(words, join).connect(spelling, join, nn.Dropout(0.5), out)
    return dag.set_input([words, spelling]).set_output(out)


def reducers():
    named = [nn.Reduce(how) for how in ("sum", "mean", "max", "logsumexp", "first", "last")]
    others = nn.Attention(4, 3), nn.GatedAttention(4, 3), nn.TopKMean(2), nn.FinalStates()
    return on_words(nn.ConcatTable(*named, *others), nn.JoinTable(-1))


MODELS = {
    "tagger": tagger,
    "reducers": reducers,
    "hierarchy": lambda: Sequential(
        nn.SelectTable(1), nn.MapReduce(nn.MapReduce(Embedding(5, 4), nn.Attention(4, 3)), "max"), Linear(4, 2)
    ),
    "lengths": lambda: on_words(
        nn.Upsample(3), nn.Conv1d(4, 2, 3, stride=2), nn.SeqReverseSequence(1), nn.Padded(MaskedSum())
    ),
    "transformer": lambda: on_words(nn.TransformerEncoder(4, 2, positions="sinusoidal")),
    "causal": lambda: on_words(nn.TransformerEncoder(4, 2, causal=True, positions="rotary", window=3)),
}


@pytest.mark.parametrize("name", MODELS)
def test_program_agrees_on_other_shapes(name):
    model, example, file = OnTensors(MODELS[name]()).eval(), batch([3, 2, 4]), io.BytesIO()
    program = torch.export.export(model, example, dynamic_shapes=[{0: Dim.DYNAMIC}] * len(example))
    assert not [node for node in program.graph.nodes if "distseq" in str(node.target)]
    torch.export.save(program, file)
    loaded = torch.export.load(file).module()
    for lengths in [5, 0, 1, 9, 2], [1], [0, 0]:
        inputs = batch(lengths)
        torch.testing.assert_close(loaded(*inputs), model(*inputs))
