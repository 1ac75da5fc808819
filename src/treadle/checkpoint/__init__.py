"""Reads a published model's files: its config, and its tensors in any supported format.

find.py tells a Hugging Face checkpoint from a GGUF file, which the `gguf` package here reads. For a
checkpoint, hub.py finds or downloads the folder, config.py reads config.json, and tensors.py serves
the tensors to a backend as a `TensorSource`.

To add a kind of weight file, write a module whose `read_header(path)` returns a `StoredTensor` for
each tensor, as safetensors.py and torch_zip.py do. Then have `weight_file_names` and `read_header`
in tensors.py recognise the file, and `Repository.download_weights` in hub.py fetch it.

To add a way of quantising the stored values, have quantization.py accept its config, and packed.py
turn its tensors into a `QuantizedTensor`. The formats that floats are packed into as they load,
such as int4, belong to `treadle.backends`.
"""
