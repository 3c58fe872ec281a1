from forge_lab.models.ternary import PackedLinear as PackedLinear
from forge_lab.models.ternary import TernaryLinear as TernaryLinear
from forge_lab.models.ternary import quantise_weight as quantise_weight
