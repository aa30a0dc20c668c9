"""A pruned file is a drop-in for its source."""

import numpy as np
import onnx
import pytest
from onnx import helper

import onnxprune
from onnxprune.graph import save as saving
from onnxprune.graph.load import load
from tests.graphs import parse, run


def source(kind="float", opset=17):
    dtype = np.float16 if kind == "float16" else np.float64 if kind == "double" else np.float32
    random = np.random.default_rng(0)
    shapes = {"a": (6, 512), "b": (512, 4), "bias": (512,)}
    return parse(
        f"""net ({kind}[batch,6] x, int32[3] unused, {kind}[batch,4] offset)
            => ({kind}[batch,4] z, {kind}[?,4] y, {kind}[batch,6] x) {{
        [up] p = Gemm(x, a, bias)  q = Tanh(p)  y = MatMul(q, b)  z = Add(y, offset) }}""",
        opset,
        **{name: random.normal(0, 0.2, shape).astype(dtype) for name, shape in shapes.items()},
    )


def feed(batch, dtype=np.float32):
    x, offset = (np.ones((batch, width), dtype) for width in (6, 4))
    return {"x": x, "unused": np.zeros(3, np.int32), "offset": offset}


def pruned(proto, folder):
    onnx.save(proto, folder / "dense.onnx")
    output = folder / "slim.onnx"
    onnxprune.prune(folder / "dense.onnx", output=output, keep_channels=0.5, criterion="l2")
    onnx.checker.check_model(output, full_check=True)
    return onnx.load(output)


@pytest.mark.parametrize(
    ("kind", "opset"), [("float", 9), ("float", 23), ("float16", 13), ("double", 17)]
)
def test_interface_precision_and_versions_stay(kind, opset, tmp_path):
    dense = onnx.shape_inference.infer_shapes(source(kind, opset))
    slim = pruned(dense, tmp_path)
    assert (slim.graph.input, slim.graph.output) == (dense.graph.input, dense.graph.output)
    assert (slim.ir_version, slim.opset_import) == (dense.ir_version, dense.opset_import)
    assert sorted(t.dims[:] for t in slim.graph.initializer) == [[6, 256], [256], [256, 4]]
    (element,) = {
        tensor.data_type for tensor in (*slim.graph.initializer, *dense.graph.initializer)
    }
    results = run(slim, feed(5, helper.tensor_dtype_to_np_dtype(element)))
    assert [array.shape for array in results] == [(5, 4), (5, 4), (5, 6)]


def test_metadata_stays(tmp_path):
    dense = source(opset=21)
    texts = {"doc_string": "Über", "domain": "org.x", "producer_name": "p", "producer_version": "2"}
    dense.MergeFrom(onnx.ModelProto(model_version=7, **texts))
    helper.set_model_props(dense, {"names": "{0: '猫'}", "stride": "32"})
    dense.graph.node[0].ClearField("domain")
    for part in (dense.graph, dense.graph.node[0], dense.graph.input[0]):
        part.doc_string = "note"
        part.metadata_props.add(key="origin", value="here")
    slim = pruned(dense, tmp_path)
    assert all(getattr(slim, name) == getattr(dense, name) for name in (*texts, "model_version"))
    assert slim.metadata_props[:2] == dense.metadata_props[:]
    assert all(entry.key.startswith("onnxprune") for entry in slim.metadata_props[2:])
    assert (slim.graph.name, slim.graph.doc_string) == ("net", "note")
    assert slim.graph.metadata_props == dense.graph.metadata_props
    assert (slim.graph.node[0], slim.graph.input) == (dense.graph.node[0], dense.graph.input)


@pytest.mark.parametrize(("ir_version", "listed"), [(3, 3), (4, 0)])
def test_weights_listed_as_inputs(ir_version, listed, tmp_path):
    dense = source(opset=9)
    dense.ir_version = ir_version
    for tensor in dense.graph.initializer:
        dense.graph.input.append(helper.make_tensor_value_info(tensor.name, 1, tensor.dims))
    slim = pruned(dense, tmp_path)
    assert slim.graph.input[:3] == dense.graph.input[:3]
    assert (slim.ir_version, len(slim.graph.input)) == (ir_version, 3 + listed)
    assert run(slim, feed(2))[0].shape == (2, 4)


def test_attributes_of_every_type_survive():
    node = helper.make_node("Plugin", ["x"], ["y"], "p", domain="acme", f=0.1, i=3, raw=b"\xff\0")
    values = {"text": "é", "texts": ["a", "b"], "floats": [1.0, 2.0], "ints": [1], "blank": ""}
    node.attribute.extend(helper.make_attribute(*item) for item in values.items())
    node.attribute.append(helper.make_attribute("none", [], attr_type=onnx.AttributeProto.INTS))
    node.attribute.append(
        helper.make_attribute("t", helper.make_tensor("t", 7, [1], b"1" * 8, True))
    )
    proto = parse("g (float[1] x) => (float[1] y) { y = Relu(x) }")
    proto.graph.node[0].CopyFrom(node)
    assert saving.to_proto(load(proto)).graph.node[0] == node


def test_large_model_has_its_weights_beside_it(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "INLINE_LIMIT_BYTES", 1000)
    saving.save(load(source()), tmp_path / "big.onnx")
    model, weights = sorted(tmp_path.iterdir())
    assert model.stat().st_size < 4096 < weights.stat().st_size
    assert load(model).files == (model, weights)
    np.testing.assert_array_equal(run(model, feed(2))[0], run(source(), feed(2))[0])


@pytest.mark.parametrize("fault", ["invalid", "does not run"])
def test_bad_result_leaves_the_earlier_file(fault, tmp_path):
    model, path = load(source()), tmp_path / "out.onnx"
    path.write_text("earlier")
    if fault == "invalid":
        model.graph.nodes[1].attrs["nonsense"] = 1
    else:
        model.set_input(model.graph.nodes[2], 1, np.ones((3, 4), np.float32))
    with pytest.raises(onnxprune.OnnxpruneError):
        saving.save(model, path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]


@pytest.mark.parametrize(("came_apart", "files"), [(False, 1), (True, 2)])
def test_weights_that_came_apart_stay_so_from_half_the_limit(
    came_apart, files, tmp_path, monkeypatch
):
    model = load(source())
    size = sum(tensor.values.nbytes for tensor in model.constants())
    monkeypatch.setattr(saving, "INLINE_LIMIT_BYTES", size + 1)
    saving.write(model, tmp_path / "out.onnx", came_apart)
    assert len(list(tmp_path.iterdir())) == files
