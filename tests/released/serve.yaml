model: owner/name
port: 8123
max_num_seqs: 2
max-model-len: 4K
served-model-name: [first, second]
api-key: [0123]
revision: 3.10
quantization: wint8
enable-prefix-caching: false
trust-remote-code: true
gpu-memory-utilization: 0.5
download-dir: null
hf-overrides:
  rope_theta: 500
