"""FP16 and INT8, through ONNX Runtime's converters. Inputs and outputs keep their types."""

from collections.abc import Iterable

import numpy as np
import onnx
import onnx.version_converter
import onnx_graphsurgeon as gs
from onnxruntime import quantization
from onnxruntime.quantization.calibrate import TensorsData
from onnxruntime.transformers import float16

from onnxprune.errors import InputError, one_line
from onnxprune.graph.export import to_proto
from onnxprune.graph.load import load
from onnxprune.graph.model import CAPTURES, Model, operator, producer, redirect_readers, tensors_of
from onnxprune.graph.runtime import Feed, Runtime
from onnxprune.graph.save import INLINE_LIMIT_BYTES
from onnxprune.graph.weights import QUANTIZERS
from onnxprune.passes.int8_ranges import activation_limits
from onnxprune.passes.registry import PASSES
from onnxprune.targets.target import layer_widths
from onnxprune.targets.tensorrt.trtexec import is_quantized

FP16_MAX = float(np.finfo(np.float16).max)
PER_CHANNEL_OPSET = 13
QUANTIZED_OPERATORS = ["Conv", "ConvTranspose", "Gemm", "MatMul"]
# Q/DQ on the inputs and the float weights of layers only, with zero points of 0. TensorRT fuses
# what follows a layer up to the next Q, and refuses a quantized bias.
TENSORRT_FORM = {
    "ActivationSymmetric": True,
    "WeightSymmetric": True,
    "AddQDQPairToWeight": True,
    "QuantizeBias": False,
    "OpTypesToExcludeOutputQuantization": QUANTIZED_OPERATORS,
    "QDQOpTypePerChannelSupportToAxis": {"MatMul": 1},
}


@PASSES.register("fp16")
def to_fp16(model: Model) -> Model:
    """What FP16 cannot hold stays in FP32: sizes, variances and weights beyond its range."""
    if not any(_is(t, np.float32) and t.values.ndim > 1 for t in model.constants()) and any(
        _is(t, np.float16) for t in model.constants()
    ):
        return model.copy()
    converted = float16.convert_float_to_float16(
        _proto_with_types(model),
        keep_io_types=True,
        disable_shape_infer=True,
        op_block_list=[*float16.DEFAULT_OP_BLOCK_LIST, *QUANTIZERS],
        node_block_list=[node.name for node in model.graph.nodes if _needs_fp32(model, node)],
    )
    result = _reloaded(converted, model)
    _skip_round_trips(result, original={node.name for node in model.graph.nodes})
    return result


@PASSES.register("int8")
def to_int8(model: Model, samples: Iterable[Feed], runtime: Runtime | None = None) -> Model:
    """Symmetric Q/DQ: one scale for each activation, and one for each output channel."""
    if is_quantized(model):
        raise InputError("The model is already quantized. Give the float model instead.")
    source = _at_per_channel_opset(_in_fp32(model))
    layers = [node for node in source.graph.nodes if _is_quantizable(node)]
    if not layers:
        raise InputError("The model has no Conv, Gemm or MatMul with weights. Keep it in float.")
    limits = activation_limits(source, [node.inputs[0] for node in layers], samples, runtime)
    ranges = {name: (np.float32(-limit), np.float32(limit)) for name, limit in limits.items()}
    quantizer = quantization.QDQQuantizer(
        _proto_with_types(source),
        per_channel=True,
        reduce_range=False,
        weight_qType=quantization.QuantType.QInt8,
        activation_qType=quantization.QuantType.QInt8,
        tensors_range=TensorsData(quantization.CalibrationMethod.MinMax, ranges),
        nodes_to_quantize=[node.name for node in layers if node.inputs[0].name in limits],
        nodes_to_exclude=[],
        op_types_to_quantize=QUANTIZED_OPERATORS,
        extra_options=dict(TENSORRT_FORM),
    )
    result = _reloaded(quantizer.quantize_model(), model)
    # The quantizer signs the file as its producer.
    result.header = source.header
    return result


def _is(tensor: gs.Tensor, dtype: type) -> bool:
    return tensor.dtype is not None and np.dtype(tensor.dtype) == dtype


def _needs_fp32(model: Model, node: gs.Node) -> bool:
    weights = (t.values for t in node.inputs if isinstance(t, gs.Constant) and _is(t, np.float32))
    too_large = any(values.size > 1 and np.abs(values).max() > FP16_MAX for values in weights)
    from_shapes = node.outputs[0].name in model.computed
    return too_large or from_shapes or _computes_variance(node) or _crashes_in_fp16(node)


def _crashes_in_fp16(node: gs.Node) -> bool:
    """ONNX Runtime 1.32 segfaults on the CPU while fusing a ViT's Transpose into its MatMul."""
    return node.op == "Transpose" and any(
        reader.op == "MatMul" and isinstance(reader.inputs[1], gs.Constant)
        for reader in node.outputs[0].outputs
    )


def _skip_round_trips(model: Model, original: set[str]) -> None:
    """The converter casts to FP16 and back even between two nodes that stay in FP32."""
    added = {n.name: n for n in model.graph.nodes if n.op == "Cast" and n.name not in original}
    for back in added.values():
        down = producer(back.inputs[0])
        if down is None or down.name not in added or not _is(back.outputs[0], np.float32):
            continue
        source, rounded = down.inputs[0], back.outputs[0]
        back.inputs = [source]
        redirect_readers(rounded, source, (n for n in rounded.outputs if CAPTURES not in n.attrs))
    model.remove_dead_nodes()


def _computes_variance(node: gs.Node) -> bool:
    """Whether the node is in the Pow, ReduceMean, Add, Sqrt of a spelled-out normalisation."""
    steps = ["Pow", "ReduceMean", "Add", "Sqrt"]
    if node.op not in steps:
        return False
    current: gs.Node | None = node
    for _ in range(steps.index(node.op)):
        current = producer(current.inputs[0]) if current else None
    for step in steps:
        if current is None or current.op != step:
            return False
        current = next(iter(current.outputs[0].outputs), None)
    return True


def _is_quantizable(node: gs.Node) -> bool:
    """A layer with one output, such as YOLOv8's box decoder, saves nothing and loses much."""
    widths = layer_widths(node)
    if widths is None or widths[1] * node.attrs.get("group", 1) == 1:
        return False
    data, weight = node.inputs[:2]
    fixed = isinstance(weight, gs.Constant) and not isinstance(data, gs.Constant)
    return fixed and _is(weight, np.float32)


def _in_fp32(model: Model) -> Model:
    """Before opset 19, QuantizeLinear takes no FP16."""
    result = model.copy()
    graph = result.graph
    if not any(_is(tensor, np.float16) for tensor in tensors_of(graph.nodes).values()):
        return result
    for node in graph.nodes:
        for name, value in node.attrs.items():
            if isinstance(value, gs.Constant) and _is(value, np.float16):
                node.attrs[name] = gs.Constant(value.name, value.values.astype(np.float32))
        if operator(node) == "Cast" and node.attrs["to"] == onnx.TensorProto.FLOAT16:
            node.attrs["to"] = onnx.TensorProto.FLOAT
    for tensor in list(result.constants()):
        if _is(tensor, np.float16):
            tensor.values = tensor.values.astype(np.float32)
            tensor.export_dtype = None
    for port in (t for t in (*graph.inputs, *graph.outputs) if _is(t, np.float16)):
        inner = gs.Variable(result.fresh_name(f"{port.name}_fp32"))
        redirect_readers(port, inner)
        name, writer = result.fresh_name(f"{port.name}_cast"), producer(port)
        if writer is None:
            cast = gs.Node("Cast", name, {"to": onnx.TensorProto.FLOAT}, [port], [inner])
        else:
            writer.outputs = [inner if tensor is port else tensor for tensor in writer.outputs]
            cast = gs.Node("Cast", name, {"to": onnx.TensorProto.FLOAT16}, [inner], [port])
        graph.nodes.append(cast)
    return _reloaded(_proto(result), model)


def _at_per_channel_opset(model: Model) -> Model:
    if model.opset >= PER_CHANNEL_OPSET:
        return model
    try:
        raised = onnx.version_converter.convert_version(_proto(model), PER_CHANNEL_OPSET)
    except (RuntimeError, onnx.version_converter.ConvertError) as error:
        raise InputError(
            f"INT8 needs opset 13, and ONNX cannot convert this model to it: {one_line(error)}. "
            "Export it with opset 13 or later."
        ) from error
    result = _reloaded(raised, model)
    result.header.CopyFrom(model.header)
    del result.header.opset_import[:]
    result.header.opset_import.extend(raised.opset_import)
    result.header.ir_version = max(model.header.ir_version, 7)
    return result


def _proto(model: Model) -> onnx.ModelProto:
    if sum(tensor.values.nbytes for tensor in model.constants()) >= INLINE_LIMIT_BYTES:
        raise InputError("Precision can be changed only in models under 2 GB. Prune it first.")
    return to_proto(model)


def _proto_with_types(model: Model) -> onnx.ModelProto:
    """The converters need each tensor's type, which their own inference does not always find."""
    proto = _proto(model)
    graph = proto.graph
    declared = {info.name for info in (*graph.input, *graph.output, *graph.value_info)}
    for name, tensor in tensors_of(model.graph.nodes).items():
        if name not in declared and isinstance(tensor, gs.Variable) and tensor.dtype is not None:
            kind = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(tensor.dtype))
            graph.value_info.append(onnx.helper.make_tensor_value_info(name, kind, None))
    return proto


def _reloaded(proto: onnx.ModelProto, like: Model) -> Model:
    model = load(proto, like.input_shapes)
    model.assumed_inputs = like.assumed_inputs
    return model
