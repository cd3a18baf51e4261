"""A row's sampling settings, as the kernels read them."""

from dataclasses import dataclass

from qcompile.compiler.backends.gpu.common.kernel import FlatArray
from qcompile.compiler.mlir.builder import F32, Value
from qcompile.runtime.artifact.gpu_calls import ROW_SETTINGS, SETTING_WORDS

_LARGEST_EXPONENT = 80.0
"""No weight is less than e to the minus this, which is still a normal f32."""


@dataclass(frozen=True)
class RowSettings:
    """One row of `ROW_SETTINGS`."""

    temperature: Value
    top_k: Value
    top_p: Value
    log_min_p: Value
    uniform: Value
    mask_start: Value

    @classmethod
    def load(cls, table: FlatArray, row: Value) -> "RowSettings":
        """Load a row's settings from an array of words."""
        fields = {}
        for offset, name in enumerate(ROW_SETTINGS.names or ()):
            word = table[row * SETTING_WORDS + offset]
            is_float = ROW_SETTINGS[name].kind == "f"
            fields[name] = word.bitcast(F32) if is_float else word
        return cls(**fields)

    def weight(self, distance: Value) -> Value:
        """Return the *weight*, or unnormalized probability, of a logit that lies this far below one of weight 1."""
        exponent = -(distance / self.temperature).min(_LARGEST_EXPONENT)
        return exponent.apply("math.exp")
