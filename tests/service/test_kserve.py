import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vitforge.errors import InputError
from vitforge.service import kserve


def test_classification_is_value_index_and_then_label():
    values = np.array([[1, 5, 10, 4]], np.float32)
    assert kserve.classification(values, 2, ()).tolist() == [["10:2", "5:1"]]
    assert kserve.classification(values, 2, "abcd").tolist() == [["10:2:c", "5:1:b"]]


@given(st.sampled_from([1, 7, 200_001]), st.sampled_from(["u1", "f4"]), st.booleans(), st.text())
def test_tensors_survive_the_wire_exactly(count, dtype, is_binary, id):
    values = (np.random.default_rng(count).random((1, count)) * 256).astype(dtype)
    wire = kserve.write_message({"id": id}, "inputs", [("x", values, is_binary)])
    message, raw = kserve.parse(*wire, kserve.InferRequest)
    received = kserve.read_tensor(message.inputs[0], raw)
    assert message.id == id and received.flags.aligned
    np.testing.assert_array_equal(received, values, strict=True)


@pytest.mark.parametrize("data", [[1, 256], [1, -1], [1, 0.5], [1, "2"], [1, None], [1], "1,2", {}])
def test_pixels_are_never_wrapped_rounded_or_padded(data):
    tensor = {"name": "x", "datatype": "UINT8", "shape": [2], "data": data}
    message, raw = kserve.parse(json.dumps({"inputs": [tensor]}).encode(), {}, kserve.InferRequest)
    with pytest.raises(InputError):
        kserve.read_tensor(message.inputs[0], raw)
