"""Reading a rank's slice of each weight from a checkpoint."""

from pathlib import Path

import torch
from torch import Tensor

from rayllm.kernels.quantized import Weight
from rayllm.models.layout import Layout, ShardedWeight
from rayllm.models.loader import kv_scales
from rayllm.models.loader.stacked import unstack
from rayllm.models.loader.tensors import FLOATS, INTEGERS, Expected, Tensors
from rayllm.models.quant import packings
from rayllm.models.quant.formats import Encoding
from rayllm.parallel.shard import Dim


class Weights:
    """Construction refuses a checkpoint whose tensors do not match the layout.

    The tensors say which modules are quantized, because each quantizer matches its list of exceptions in its own way.
    """

    def __init__(self, model: str, files: list[Path], layout: Layout) -> None:
        self._names, quantization = layout.architecture.names, layout.architecture.quantization
        self._quantization = None if quantization is None or quantization.at_load else quantization
        self.quantized = self._quantization is not None
        ignored = self._names.ignored + (packings.UNNEEDED if self.quantized else ())
        self._model, self._tensors = model, Tensors(model, files, self._names, ignored, kv_scales.ENDINGS)
        unstack(self._tensors, layout)
        self.has_head = layout.architecture.draft_head is None and self._find_head(layout)
        self._check(layout)
        # The tensors know their type better than config.json does. Norms are often kept wider than the rest.
        linear = next(each for each in layout.layers[0].values() if each.spec.linear)
        typical = layout.outer["norm" if layout.architecture.draft_head else "embedding"] if self.quantized else linear
        self.dtype = FLOATS[self._tensors[typical.slices[0].name + typical.spec.suffix].dtype]

    def read(self, weight: ShardedWeight, dtype: torch.dtype) -> tuple[Weight, Tensor | None]:
        """The weight, as [out, in], and its bias. Both are copies."""
        bias, slices = None, weight.slices
        if weight.biased:
            bias = torch.cat([self._tensors.read(f"{each.name}.bias", each.rows) for each in slices]).to(dtype)
        if encoding := self._encoding(weight, slices[0].name):
            return packings.read_quantized(self._tensors, weight, encoding), bias
        values, columns = torch.empty(weight.shape, dtype=dtype), [dim.local for dim in weight.spec.columns]
        for each, target in zip(slices, values.split([len(each.rows) for each in slices]), strict=True):
            if weight.transposed:
                target.T.copy_(self._tensors.read(each.name + weight.spec.suffix, *columns, each.rows))
            else:
                target.copy_(self._tensors.read(each.name + weight.spec.suffix, each.rows, *columns))
        return values, bias

    def kv_scales(self, qkv: ShardedWeight, kv_heads: Dim) -> Tensor | None:
        """Those of the attention module that holds `qkv`."""
        return kv_scales.read_kv_scales(self._model, self._tensors, qkv.slices[0].name.rpartition(".")[0], kv_heads)

    def _find_head(self, layout: Layout) -> bool:
        head, embedding = (f"{layout.outer[key].names[0]}.weight" for key in ("head", "embedding"))
        if layout.architecture.tied and head in self._tensors and embedding not in self._tensors:
            self._tensors.rename(head, embedding)  # a tied pair is saved once, and AutoAWQ keeps the head's name
        return head in self._tensors or bool(self._encoding(layout.outer["head"], *layout.outer["head"].names))

    def _encoding(self, weight: ShardedWeight, name: str) -> Encoding | None:
        if self._quantization is None or not weight.spec.linear:
            return None
        encoding = self._quantization.encoding(self._names.spellings(name))
        if (plain := name + weight.spec.suffix) in self._tensors:
            return None if self._tensors[plain].dtype in FLOATS else encoding
        scaled = encoding and f"{name}.{encoding.scale_name}" in self._tensors
        return encoding if scaled or weight.spec.quantized else None

    def _check(self, layout: Layout) -> None:
        weights = list(layout.weights())
        if layout.architecture.tied and self.has_head:
            weights.append(layout.outer["head"])
        expected: dict[str, Expected] = {}
        zero_biases = []
        for weight in weights:
            slices = [each for copy in weight.copies() for each in copy.slices]
            encoding = self._encoding(weight, slices[0].name)
            for each in slices:
                if self._encoding(weight, each.name) != encoding:
                    problem = "has unlike formats in matrices that rayllm multiplies as one"
                    self._tensors.refuse(problem, [slices[0].name, each.name])
                if encoding:
                    expected |= packings.expected_tensors(self._tensors, each, encoding)
                else:
                    shape, dtypes = (
                        each.shape[:: -1 if weight.transposed else 1],
                        INTEGERS if weight.spec.integer else FLOATS,
                    )
                    expected[each.name + weight.spec.suffix] = Expected(shape, tuple(dtypes))
                bias = f"{each.name}.bias"
                if not weight.biased and encoding and bias in self._tensors:
                    zero_biases.append(bias)  # older AutoGPTQ gave every linear layer one
                elif not weight.biased:
                    continue
                expected[bias] = Expected(each.shape[:1])
        self._tensors.check(expected)
        if nonzero := [name for name in zero_biases if self._tensors.read(name).any()]:
            self._tensors.refuse("has biases that its config.json does not call for", nonzero)
