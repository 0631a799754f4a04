"""Varied modules for the exporter. Each has one expected outcome from PyTorch's, and from ours."""

import collections
import dataclasses
from collections.abc import Callable

import torch
from torch import nn
from torch.nn import functional as F


class Lambda(nn.Module):
    def __init__(self, function, **layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleDict(layers)

    def forward(self, x):
        return self.function(x, **self.layers)


class Pair(Lambda):
    def forward(self, x, y):
        return self.function(x, y, **self.layers)


@dataclasses.dataclass
class Entry:
    make: Callable[[], nn.Module]
    inputs: Callable[[int, int], tuple]  # of the sizes b and t
    axes: tuple  # for each input
    example: tuple[int, int] = (3, 7)
    other: tuple[int, int] = (5, 12)
    pytorch: bool = True  # whether its default exporter gives a file that is right at `other`
    refusal: str | None = None


BT, B = {0: "b", 1: "t"}, {0: "b"}


def rows(make, **options):
    return Entry(make, lambda b, t: (torch.randn(b, t, 8),), (BT,), **options)


def pairs(make, **options):
    return Entry(make, lambda b, t: tuple(torch.randn(2, b, t, 8)), (BT, BT), **options)


def images(make, **options):
    axes = ({0: "b", 2: "t"},)
    options = {"example": (2, 16), "other": (3, 22)} | options
    return Entry(make, lambda b, t: (torch.randn(b, 4, t, 16),), axes, **options)


def tokens(make, **options):
    return Entry(make, lambda b, t: (torch.randint(50, (b, t)),), (BT,), **options)


def function(body, **options):
    return rows(lambda: Lambda(body), **options)


def hugging_face(model, config, **settings):
    def make():
        import transformers

        small = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 16} | settings
        small |= {"num_hidden_layers": 1, "num_attention_heads": 2}
        return getattr(transformers, model)(getattr(transformers, config)(**small))

    return make


Both = collections.namedtuple("Both", "low high")


@dataclasses.dataclass
class Result:
    mean: torch.Tensor
    note: str = "not a tensor"


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x * 2


class Looping(nn.Module):
    def forward(self, x):
        total = x[:, 0]
        for step in range(x.size(1)):
            if step % 2 == 1:
                total = total + x[:, step]
        return {"total": total}


def small_net():
    return nn.Sequential(nn.Linear(8, 4), nn.ReLU(), nn.Flatten(0, 1)).eval()


def tied():
    embed, head = nn.Embedding(50, 8), nn.Linear(8, 50)
    head.weight = embed.weight
    return nn.Sequential(embed, head)


def hooked():
    layer = nn.Linear(8, 8)
    layer.register_forward_hook(lambda _, inputs, output: output + inputs[0])
    return layer


def classifier():
    layers = nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(4, 2))


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1)


def assigned(x):
    y = torch.zeros_like(x)
    y[:, 1:] = x[:, :-1]
    return y


def for_onnx(x):
    return x.abs() if torch.onnx.is_in_onnx_export() else torch.from_numpy(abs(x.numpy()))


ZOO = {
    "linear": rows(lambda: nn.Linear(8, 4)),
    "lazy linear": rows(lambda: nn.LazyLinear(4)),
    "weight norm": rows(lambda: nn.utils.parametrizations.weight_norm(nn.Linear(8, 4))),
    "spectral norm": rows(lambda: nn.utils.spectral_norm(nn.Linear(8, 4))),
    "norms": rows(lambda: nn.Sequential(nn.LayerNorm(8), nn.RMSNorm(8), nn.GLU(), nn.Mish())),
    "hook": rows(hooked),
    "lstm": rows(lambda: nn.LSTM(8, 5, batch_first=True)),
    "deep lstm": rows(lambda: nn.LSTM(8, 5, 2, bidirectional=True), pytorch=False),
    "gru": rows(lambda: nn.GRU(8, 5, 2, batch_first=True, bidirectional=True)),
    "relu rnn": rows(lambda: nn.RNN(8, 5, nonlinearity="relu", bias=False), pytorch=False),
    "lstm head": rows(
        lambda: Lambda(
            lambda x, rnn, head: head(rnn(x)[0]).flatten(0, 1),
            rnn=nn.LSTM(8, 5),
            head=nn.Linear(5, 2),
        ),
    ),
    "lstm cell": rows(lambda: Lambda(lambda x, cell: cell(x[:, 0]), cell=nn.LSTMCell(8, 5))),
    "encoder": rows(encoder),
    "padded encoder": rows(
        lambda: Lambda(
            lambda x, net: net(x, src_key_padding_mask=(torch.ones_like(x[..., 0]).cumsum(1) > 5)),
            net=encoder(),
        )
    ),
    "cross attention": pairs(
        lambda: Pair(lambda x, y, a: a(x, y, y), a=nn.MultiheadAttention(8, 2, batch_first=True))
    ),
    "causal attention": function(
        lambda x: F.scaled_dot_product_attention(*[x[:, None]] * 3, is_causal=True)
    ),
    "einsum": pairs(lambda: Pair(lambda x, y: torch.einsum("btc,bsc->bts", x, y))),
    "classifier": images(classifier),
    "batch of one": images(classifier, example=(1, 16)),
    "strided": images(lambda: nn.Sequential(nn.Conv2d(4, 4, 3, 2, groups=2), nn.MaxPool2d(2))),
    "transposed": images(lambda: nn.Sequential(nn.ConvTranspose2d(4, 4, 2, 2), nn.PixelShuffle(2))),
    "image norms": images(lambda: nn.Sequential(nn.GroupNorm(2, 4), nn.InstanceNorm2d(4))),
    "upsample": images(lambda: nn.Upsample(scale_factor=2, mode="bilinear")),
    "reflection": images(lambda: nn.ReflectionPad2d(2)),
    "unfold": images(lambda: nn.Unfold(3)),
    "grid sample": images(
        lambda: Lambda(lambda x: F.grid_sample(x, x[..., :2].tanh(), align_corners=False))
    ),
    "tied weights": tokens(tied),
    "one hot": tokens(lambda: Lambda(lambda x: F.one_hot(x, 50).float().mean(1))),
    "top k": function(lambda x: x.topk(3)),
    "scan": function(lambda x: (x.cumsum(1), x.flip(1), x.roll(1, 2), x.tril())),
    "assignment": function(assigned),
    "changes its input": function(lambda x: x.mul_(2) + 1),
    "selection": function(lambda x: x[x > 0]),
    "cond": function(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))),
    "len": function(lambda x: x * len(x)),
    "long slice": function(lambda x: x[:, :9] * 2),
    "spectrum": function(lambda x: torch.fft.rfft(x).abs()),
    "autograd function": function(Doubled.apply),
    "named tuple": function(lambda x: Both(x.amin(1), x.amax(1))),
    "dataclass": function(lambda x: Result(x.mean(1)), pytorch=False),
    "numbers": function(lambda x: (x + 1, x.shape[0], 3), pytorch=False),
    "onnx branch": function(for_onnx),
    # PyTorch wants the dynamic shapes of this one in another form.
    "compiled": rows(lambda: torch.compile(small_net(), backend="eager"), pytorch=False),
    "scripted": rows(lambda: torch.jit.script(small_net()), pytorch=False),
    "traced": rows(lambda: torch.jit.trace(small_net(), torch.ones(2, 3, 8)), pytorch=False),
    "scripted loop": rows(lambda: torch.jit.script(Looping()), pytorch=False),
    "script inside": rows(
        lambda: nn.Sequential(nn.Linear(8, 8), torch.jit.script(small_net())), pytorch=False
    ),
    "bert": tokens(hugging_face("BertModel", "BertConfig")),
    "gpt2": tokens(hugging_face("GPT2LMHeadModel", "GPT2Config"), pytorch=False),
    "llama": tokens(hugging_face("LlamaForCausalLM", "LlamaConfig"), pytorch=False),
    "branch on values": function(
        lambda x: x if x.sum() > 0 else -x,
        pytorch=False,
        refusal=r"export_zoo.py:\d+ .*torch.where",
    ),
    "numpy": function(
        lambda x: x * x.numpy().tobytes().count(0),
        pytorch=False,
        refusal=r"export_zoo.py:\d+ .*NumPy cannot be traced",
    ),
    "fixed size": function(
        lambda x: x + torch.ones(3, 7, 8),
        pytorch=False,
        refusal=r"asked to be dynamic, but the model fixes it to \d at .*export_zoo.py:\d+",
    ),
    "eigenvalues": function(
        lambda x: torch.linalg.eigvalsh(x.mT @ x),
        pytorch=False,
        refusal=r"eigh at .*export_zoo.py:\d+, an operator that ONNX lacks",
    ),
}
