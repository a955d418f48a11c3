"""The torch functions that treat every step alone, and so apply to a Ragged's flat values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

if TYPE_CHECKING:
    from distseq.ragged.core import Ragged

# The other tensor arguments of these are weights.
_LAYERS = {"linear", "bilinear", "embedding", "layer_norm", "rms_norm", "prelu", "one_hot"}
_ELEMENTWISE = {
    *("relu", "relu_", "relu6", "leaky_relu", "elu", "selu", "celu", "gelu", "silu", "mish", "threshold", "_threshold"),
    *("tanh", "sigmoid", "log_sigmoid", "softplus", "softsign", "hardtanh", "hardsigmoid", "hardswish", "hardshrink"),
    *("softshrink", "tanhshrink", "dropout", "alpha_dropout", "exp", "log", "log1p", "sqrt", "rsqrt", "square", "abs"),
    *("sin", "cos", "neg", "pow", "clamp", "add", "sub", "mul", "div", "truediv", "maximum", "minimum", "where"),
    *("eq", "ne", "lt", "le", "gt", "ge", "isnan", "isfinite", "nan_to_num", "clone", "zeros_like", "ones_like"),
}
# Name -> position of the axis argument, which must be a feature axis.
_ALONG_AXIS = {
    **dict.fromkeys(("softmax", "log_softmax", "softmin", "glu", "cat", "concat", "argmax", "sum", "mean"), 1),
    **dict.fromkeys(("amax", "amin", "logsumexp", "squeeze"), 1),
    "normalize": 2,
}


def apply_stepwise(
    function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], kind: type[Ragged]
) -> Any:
    name = getattr(function, "__name__", str(function))
    if name not in _LAYERS and name not in _ELEMENTWISE and name not in _ALONG_AXIS:
        raise TypeError(
            f"{name} may mix steps or rows, so it does not take a Ragged. Use a distseq.nn layer, "
            "nn.MapReduce(module) to apply it to every step, or nn.Padded(module) if it needs padding"
        )
    found: list[Ragged] = []
    dense: list[Tensor] = []

    def unwrap(value: Any) -> Any:
        if isinstance(value, kind):
            found.append(value)
            return value.flat
        if isinstance(value, Tensor):
            dense.append(value)
        return type(value)(map(unwrap, value)) if type(value) in (list, tuple) else value

    args, kwargs = [unwrap(arg) for arg in args], {key: unwrap(arg) for key, arg in kwargs.items()}
    first = found[0]
    if any(other.layouts != first.layouts for other in found[1:]):
        raise ValueError(f"{name} got Raggeds with different lengths")
    if name in _LAYERS:
        if name not in ("embedding", "prelu", "one_hot") and first.flat.dim() < 2:
            raise ValueError(f"{name} needs a feature axis, but the Ragged has shape {first.shape}")
        if name.endswith("_norm") and len(args[1] if len(args) > 1 else kwargs["normalized_shape"]) >= first.flat.dim():
            raise ValueError(f"{name} on a Ragged of shape {first.shape} can work over its feature axes only")
    elif any(other.dim() != first.dim() for other in found) or any(t.dim() >= first.flat.dim() for t in dense):
        raise ValueError(
            f"{name} on a Ragged of shape {first.shape} can broadcast over its feature axes only; "
            "to give each step its row's value use r.with_values(x[r.layout.row_ids])"
        )
    if name in _ALONG_AXIS:
        position = _ALONG_AXIS[name]
        if len(args) > position:
            args[position] = first.feature_axis(args[position], name)
        else:
            kwargs["dim"] = first.feature_axis(kwargs.get("dim"), name)
    return first.with_flat(function(*args, **kwargs))
