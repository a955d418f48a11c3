"""Containers, layers, reducers and criteria. Each is an ordinary torch module; see docs/modules.md."""

from distseq.nn.carry import carried
from distseq.nn.conv import Conv1d
from distseq.nn.crf import CRF
from distseq.nn.ctc import CTC
from distseq.nn.dag import DAG
from distseq.nn.dropout import Dropout
from distseq.nn.linear_cross_entropy import LinearCrossEntropy
from distseq.nn.loss import loss_count, loss_total
from distseq.nn.map_reduce import MapReduce
from distseq.nn.map_table import MapTable
from distseq.nn.padded import Padded
from distseq.nn.parallel_criterion import ParallelCriterion
from distseq.nn.randomness import keyed
from distseq.nn.recurrent import GRU, LSTM
from distseq.nn.reducers import Attention, FinalStates, GatedAttention, Reduce, TopKMean
from distseq.nn.repeater_criterion import RepeaterCriterion
from distseq.nn.reverse import SeqReverseSequence
from distseq.nn.sequencer import BiSequencer, Repeater, Sequencer
from distseq.nn.sequencer_criterion import SequencerCriterion
from distseq.nn.table_modules import (
    CAddTable,
    CDivTable,
    CMaxTable,
    CMulTable,
    ConcatTable,
    CSubTable,
    FlattenTable,
    JoinTable,
    NarrowTable,
    ParallelTable,
    SelectTable,
    SplitTable,
)
from distseq.nn.transformer import TransformerEncoder
from distseq.nn.upsample import Upsample

__all__ = [
    "CRF",
    "CTC",
    "DAG",
    "GRU",
    "LSTM",
    "Attention",
    "BiSequencer",
    "CAddTable",
    "CDivTable",
    "CMaxTable",
    "CMulTable",
    "CSubTable",
    "ConcatTable",
    "Conv1d",
    "Dropout",
    "FinalStates",
    "FlattenTable",
    "GatedAttention",
    "JoinTable",
    "LinearCrossEntropy",
    "MapReduce",
    "MapTable",
    "NarrowTable",
    "Padded",
    "ParallelCriterion",
    "ParallelTable",
    "Reduce",
    "Repeater",
    "RepeaterCriterion",
    "SelectTable",
    "SeqReverseSequence",
    "Sequencer",
    "SequencerCriterion",
    "SplitTable",
    "TopKMean",
    "TransformerEncoder",
    "Upsample",
    "carried",
    "keyed",
    "loss_count",
    "loss_total",
]
