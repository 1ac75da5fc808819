// The kernels' interface. kernels/kernels.cpp implements it once for each instruction set.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "runtime/batch.h"
#include "runtime/kv_cache.h"
#include "runtime/matrix.h"
#include "runtime/tensor.h"
#include "runtime/thread_pool.h"

namespace treadle {

using Floats = std::vector<float>;

// What an operation cannot avoid doing: reading weights or the cache, multiplying and adding.
struct Work {
  double bytes = 0, float_operations = 0, integer_operations = 0;
};

// What an operation may use besides its recorded arguments.
struct Step {
  ThreadPool& pool;
  const Batch& batch;
  const KvCache* cache;
  const std::shared_ptr<Buffer> (&temporaries)[2];
  Scratch& scratch;
  Work& work;
};

struct Logits {
  const float* data;
  int rows, width;
  size_t stride;

  const float* operator[](int row) const { return data + row * stride; }
};

struct Draw {
  float temperature;  // 0 takes the best token
  int top_k;          // 0 keeps all
  double top_p;
  float min_p;
  double uniform;  // the random number, in [0, 1)
};

struct Routing {
  bool sigmoid, normalise;
  float least_total, scale;
  int groups, top_groups, group_best;
};

struct Score {
  float logprob;
  int rank;
  std::vector<std::pair<int, float>> best;
};

// Operations write their first tensor. backends/ops.py says what each computes.
struct Kernels {
  size_t (*matrix_bytes)(const Matrix&);
  void (*pack)(ThreadPool&, const Matrix&, const SourceRows&);

  void (*embed)(const Step&, const Tensor& out, const Matrix& table);
  void (*linear)(const Step&, const Tensor& out, const Tensor& in, const Matrix& weights,
                 const Floats& bias);
  void (*linear_per_head)(const Step&, const Tensor& out, const Tensor& in, const Matrix& weights);
  void (*norm)(const Step&, const Tensor& out, const Tensor& in, const Floats& weight,
               float epsilon);
  void (*rotation)(const Step&, const Tensor& out, const Floats& frequencies,
                   const std::vector<int>& axes, float scale);
  void (*rope)(const Step&, const Tensor& out, const Tensor& in, const Tensor& rotation,
               bool adjacent);
  void (*attention)(const Step&, const Tensor& out, const Tensor& queries, const Tensor& keys,
                    const Tensor& values, int layer, float scale, int window);
  void (*latent_attention)(const Step&, const Tensor& out, const Tensor& queries,
                           const Tensor& latents, int layer, float scale);
  void (*patch_attention)(const Step&, const Tensor& out, const Tensor& queries, const Tensor& keys,
                          const Tensor& values, int heads, float scale, bool windowed);
  void (*route)(const Step&, const Tensor& out, const Tensor& logits, const Floats& bias,
                const Routing&);
  void (*experts)(const Step&, const Tensor& out, const Tensor& in, const Tensor& routes,
                  const Matrix& gate_up, const Matrix& down);
  void (*concat)(const Step&, const Tensor& out, const Tensor& left, const Tensor& right,
                 int heads);
  void (*join_rows)(const Step&, const Tensor& out, const Tensor& in);
  void (*gelu)(const Step&, const Tensor& out, const Tensor& in);
  void (*select)(const Step&, const Tensor& out, const Tensor& in);
  void (*scale)(const Step&, const Tensor& out, const Tensor& in, float factor);
  void (*add)(const Step&, const Tensor& out, const Tensor& base, const Tensor& update,
              float factor);

  std::vector<int> (*sample)(ThreadPool&, const Logits&, std::span<const Draw>);
  Floats (*distribution)(const Logits&, const Draw&);
  std::vector<Score> (*score)(ThreadPool&, const Logits&, std::span<const int> tokens, int best);

  // The most of each kind of work that the machine does in a second, streaming `bytes` of memory.
  Work (*measure_limits)(ThreadPool&, size_t bytes);
};

// The instruction sets that this build and this CPU share, best first.
std::vector<std::string> instruction_sets();

const Kernels& kernels_for(const std::string& instruction_set);

}  // namespace treadle
