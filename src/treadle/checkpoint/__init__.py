"""Reads a published model's files: its config, and its tensors in any supported format.

hub.py finds or downloads the folder, config.py reads config.json, and tensors.py serves the tensors
to a backend as a `TensorSource`.

To add a kind of weight file, write a module whose `read_header(path)` returns a `StoredTensor` for
each tensor, as safetensors.py and torch_zip.py do. Then have `weight_file_names` and `_read_header`
in tensors.py recognise the file, and `Repository.download_weights` in hub.py fetch it.

To add a way of quantising the stored values, start from fp8.py, which reads `quantization_config`
and the scales, and from `DTYPES` in stored.py. The formats that weights are packed into as they
load, such as int4, belong to `treadle.backends`.
"""
