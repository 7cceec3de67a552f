"""Name the groups of ops that behave alike."""


def ops(names: str) -> frozenset[str]:
    return frozenset(names.split())


RANDOM = ops("Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike")
# Runtimes recognise quantized ops by these nodes around them, so each stays where it is.
QUANTIZING = ops("QuantizeLinear com.microsoft::QuantizeLinear")
DEQUANTIZING = ops("DequantizeLinear com.microsoft::DequantizeLinear")
QUANTIZATION = QUANTIZING | DEQUANTIZING | {"DequantizePacked"}
# These refuse a sequence that is longer than their table, whichever of its rows they read.
LENGTH_BOUND = ops("com.microsoft::RotaryEmbedding")
# The size of the result depends on the data, but is bounded by the size of the operands.
SELECTING = ops("Compress NonZero Unique")
PRODUCTS = ops("Conv Gemm MatMul")
POOLS = ops("AveragePool LpPool MaxPool")
REDUCTIONS = ops("""
    ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
    ReduceSum ReduceSumSquare""")
# These normalize along the attribute `axis`, and some along all later axes too.
AXIS_NORMALIZATIONS = ops("""
    Hardmax LayerNormalization LogSoftmax LpNormalization RMSNormalization Softmax""")

# Ops that pass numbers on without computing with them, from the narrowest group to the widest.
# These keep the elements and their order, under another shape.
RESHAPING = ops("Flatten Reshape Squeeze Unsqueeze")
# These keep them under another shape, dtype or name.
RELABELING = RESHAPING | ops("Cast Identity")
# These keep every element, but may repeat or reorder it.
REARRANGING = RESHAPING | ops("Expand Identity Tile Transpose")
# These may also drop elements, or join those of several operands.
MOVING = REARRANGING | ops("Concat Gather Slice Split")

# Ops that work element by element.
UNARY = ops("""
    Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu
    HardSigmoid HardSwish IsInf IsNaN LeakyRelu Log Mish Neg Not Reciprocal Relu Round Selu Shrink
    Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu""")
BROADCASTING = ops("""
    Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual Less
    LessOrEqual Max Mean Min Mod Mul Or Pow Sub Sum Where Xor""")
ELEMENTWISE = UNARY | BROADCASTING | ops("Cast Clip")
COMPARISONS = ops("Equal Greater GreaterOrEqual Less LessOrEqual")
PREDICATES = COMPARISONS | ops("IsInf IsNaN")
# These have one right answer, whichever of a kernel's loops an element goes through.
CORRECTLY_ROUNDED = PREDICATES | ops("""
    Abs Add And BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast Ceil Div Floor Mul Neg Not
    Or Round Sub Xor""")
