"""Let onnxruntime read a model's weights where they lie in its file.

Given the file itself, onnxruntime parses every weight into memory, copies it and packs it. Told
that the weights are external data in that same file, it maps each one and keeps only what it has
packed. Its rewrites and its kernels are the same either way.
"""

from itertools import islice
from pathlib import Path

from onnx import ModelProto, TensorProto

from onnxopt.common.units import KIB
from onnxopt.storage import wire

# Shape inference cannot read external data, so all that could be a shape or an index list stays.
_LEAST = 64 * KIB


def referring_to_itself(path: Path) -> ModelProto:
    """Parse a model, with each large initializer as external data at the location `path.name`.

    This shares only the walk over the fields with our reader, and onnxruntime checks each length.
    """
    with path.open("rb") as file:
        buffer = wire.FileBuffer(file)

        def refer(start: int, end: int, is_initializer: bool) -> list[wire.Piece] | None:
            found = (x for x in wire.fields(buffer, start, end) if x[0] in wire.DATA_FIELDS)
            data = list(islice(found, 2))
            if not is_initializer or [x[0] for x in data] != [TensorProto.RAW_DATA_FIELD_NUMBER]:
                return None
            *_, head, content, stop = data[0]
            tensor = TensorProto.FromString(buffer[start:head] + buffer[stop:end])
            if stop - content < _LEAST or tensor.data_location == TensorProto.EXTERNAL:
                return None
            tensor.data_location = TensorProto.EXTERNAL
            place = {"location": path.name, "offset": content, "length": stop - content}
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))
            return [tensor.SerializeToString()]

        pieces = wire.swap_tensors(buffer, lambda start, end: end - start >= _LEAST, refer)
    return ModelProto.FromString(b"".join(x for x in pieces if isinstance(x, bytes)))
