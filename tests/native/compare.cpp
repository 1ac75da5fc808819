// Runs every kernel of every instruction set, and compares the results with the portable ones.
// Needs no Python, so it can be cross-compiled. Prints the name of each set that passes.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <map>
#include <numeric>
#include <random>

#include "runtime/kernels.h"

using namespace treadle;

#ifdef TREADLE_EMULATE
namespace treadle {
namespace avx512 {
extern const Kernels kernels;
}
namespace avx512_vnni {
extern const Kernels kernels;
}
namespace amx {
extern const Kernels kernels;
}
}  // namespace treadle
#endif

struct Result {
  Floats values;
  double tolerance;  // of the error's norm, as a share of the values'
};

class Trial {
 public:
  explicit Trial(const Kernels& kernels) : kernels_(kernels) {
    for (Format format : {Format::kFloat32, Format::kFloat16, Format::kBfloat16, Format::kFloat8,
                          Format::kInt16, Format::kInt8, Format::kInt6, Format::kInt4}) {
      linear(format, false);
      linear(format, true);
      experts(format);
    }
    for (Cells cells : {Cells::kFloat16, Cells::kInt16, Cells::kInt8}) attention(cells);
    latent_attention();
    rowwise();
    sampling();
  }

  std::map<std::string, Result> results;

 private:
  static constexpr double kRounding = 2e-5;
  // A value that two sets round differently can fall on either side of an integer's boundary.
  static constexpr double kRequantised = 1e-3;

  Floats normal(size_t count) {
    Floats values(count);
    for (float& value : values) value = std::normal_distribution<float>()(random_);
    return values;
  }

  static Tensor tensor(int rows, int width, const Floats& values) {
    Tensor made(width);
    made.resize(rows);
    std::copy_n(values.begin(), rows * width, made[0]);
    return made;
  }

  Tensor tensor(int rows, int width) { return tensor(rows, width, normal(rows * width)); }

  static Floats flat(const Tensor& rows) { return {rows[0], rows[rows.rows()]}; }

  Matrix matrix(Format format, int experts, int outputs, int inputs, bool gated) {
    Matrix made{format, experts, outputs, inputs, gated, nullptr};
    made.memory = reserve_memory(kernels_.matrix_bytes(made));
    for (int expert = 0; expert < experts; ++expert) {
      for (int up = 0; up <= gated; ++up) {
        if (format == Format::kFloat8) {
          std::vector<uint8_t> codes(outputs * inputs);
          for (uint8_t& code : codes) code = uint8_t(random_() % 127 | random_() % 2 << 7);
          Floats scales = normal(outputs * ceil_div(inputs, kScaleGroup));
          for (float& scale : scales) scale /= 1000;
          kernels_.pack(pool_, made,
                        {codes.data(), format, expert, 0, outputs, up > 0, scales.data()});
          continue;
        }
        Floats values = normal(outputs * inputs);
        for (float& value : values) value /= std::sqrt(float(inputs));
        kernels_.pack(pool_, made, {values.data(), Format::kFloat32, expert, 0, outputs, up > 0});
      }
    }
    return made;
  }

  void keep(const std::string& name, Floats values, double tolerance = kRounding) {
    results[name + " " + std::to_string(results.size())] = {std::move(values), tolerance};
  }

  void linear(Format format, bool gated) {
    constexpr int kRows = 70, kInputs = 1100, kOutputs = 37;
    Matrix weights = matrix(format, 1, kOutputs, kInputs, gated);
    Floats x = normal(kRows * kInputs), bias = normal(kOutputs * (1 + gated));
    Tensor out(kOutputs);
    kernels_.linear(step_, out, tensor(kRows, kInputs, x), weights, bias);
    Floats whole = flat(out);
    for (int rows = 1; rows <= 33; ++rows) {
      kernels_.linear(step_, out, tensor(rows, kInputs, x), weights, bias);
      require(std::equal(out[0], out[rows], whole.begin()), "a product depends on its batch");
    }
    keep("linear", whole);
    if (gated) return;
    Tensor rows(kInputs);
    batch_.tokens = {0, 17, kOutputs - 1};
    kernels_.embed(step_, rows, weights);
    keep("embed", flat(rows), 0);
  }

  void experts(Format format) {
    Tensor routes(6), out(70);
    kernels_.route(step_, routes, tensor(40, 7), normal(7), {true, true, 0, 2.5f, 1, 1, 1});
    Matrix gate_up = matrix(format, 7, 45, 70, true), down = matrix(format, 7, 70, 45, false);
    kernels_.experts(step_, out, tensor(40, 70), routes, gate_up, down);
    keep("experts", flat(out), format >= Format::kInt16 ? kRequantised : kRounding);
  }

  void attention(Cells cells) {
    constexpr int kLength = 300, kSize = 72;
    KvCache cache(1, 2, kSize, 0, cells, 20, 16);
    std::vector<int> blocks(20);
    std::iota(blocks.rbegin(), blocks.rend(), 0);
    Floats all = normal(kLength * 10 * kSize);
    auto run = [&](int start, int count) {
      batch_.tokens.resize(count);
      batch_.chunks = {{start, count, blocks}};
      Tensor x = tensor(count, 10 * kSize, {all.begin() + start * 10 * kSize, all.end()});
      Tensor out(6 * kSize);
      kernels_.attention({pool_, batch_, &cache, temporaries_, scratch_, work_}, out,
                         x.columns(0, 6 * kSize), x.columns(6 * kSize, 2 * kSize),
                         x.columns(8 * kSize, 2 * kSize), 0, 0.1f, 280);
      return flat(out);
    };
    Floats whole = run(0, kLength);
    for (auto [start, count] : {std::pair{3, 1}, {250, 9}, {299, 1}}) {
      Floats part = run(start, count);
      require(std::equal(part.begin(), part.end(), whole.begin() + start * 6 * kSize),
              "attention depends on its chunk");
    }
    keep("attention", whole);
  }

  void latent_attention() {
    KvCache cache(1, 1, 46, 36, Cells::kFloat16, 3, 16);
    batch_.tokens.resize(40);
    batch_.chunks = {{0, 40, {2, 0, 1}}};
    Tensor queries = tensor(40, 3 * 46), out(3 * 36);
    kernels_.latent_attention({pool_, batch_, &cache, temporaries_, scratch_, work_}, out, queries,
                              tensor(40, 46), 0, 0.2f);
    keep("latent attention", flat(out));
  }

  void rowwise() {
    Tensor x = tensor(5, 66), angles(22), out(66);
    kernels_.norm(step_, out, x, normal(33), 1e-5f);
    keep("norm", flat(out));
    batch_.rope_positions = {0, 1, 2, 500, 70000};
    kernels_.rotation(step_, angles, normal(11), std::vector<int>(11), 1.1f);
    kernels_.rope(step_, out, x, angles, false);
    keep("rope", flat(out));
    kernels_.add(step_, out, x, tensor(5, 66), 0.3f);
    keep("add", flat(out));
  }

  void sampling() {
    Floats values = normal(5003);
    Logits logits{values.data(), 1, 5003, 0};
    for (Draw draw : {Draw{0.8f, 40, 0.9, 0, 0.3}, {1, 0, 0.7, 0, 0.6}, {1.2f, 0, 1, 0.05f, 0.9}}) {
      keep("distribution", kernels_.distribution(logits, draw));
      keep("sample", {float(kernels_.sample(pool_, logits, {&draw, 1})[0])}, 0);
    }
    Score score = kernels_.score(pool_, logits, std::vector{7}, 3)[0];
    keep("logprobs", {score.logprob, score.best[2].second});
    keep("ranks", {float(score.rank), float(score.best[2].first)}, 0);
  }

  const Kernels& kernels_;
  std::mt19937 random_;
  ThreadPool pool_{2};
  Batch batch_;
  std::shared_ptr<Buffer> temporaries_[2] = {std::make_shared<Buffer>(),
                                             std::make_shared<Buffer>()};
  Scratch scratch_;
  Work work_;
  Step step_{pool_, batch_, nullptr, temporaries_, scratch_, work_};
};

bool agree(const std::string& name, const Result& actual, const Result& expected) {
  double error = 0, size = 0;
  for (size_t i = 0; i < expected.values.size(); ++i) {
    error += std::pow(actual.values.at(i) - expected.values[i], 2);
    size += std::pow(expected.values[i], 2);
  }
  double share = std::sqrt(error / size);  // NaN, and so a failure, if nothing was computed
  if (share <= expected.tolerance) return true;
  std::fprintf(stderr, "%s is off by %g\n", name.c_str(), share);
  return false;
}

int main() {
  std::map<std::string, const Kernels*> sets;
  for (const std::string& name : instruction_sets()) sets[name] = &kernels_for(name);
#ifdef TREADLE_EMULATE
  sets["avx512"] = &avx512::kernels;
  sets["avx512_vnni"] = &avx512_vnni::kernels;
  sets["amx"] = &amx::kernels;
#endif
  Trial portable(*sets.extract("portable").mapped());
  int failures = 0;
  for (auto& [set, kernels] : sets) {
    int before = failures;
    for (auto& [name, result] : Trial(*kernels).results)
      failures += !agree(set + " " + name, result, portable.results.at(name));
    if (failures == before) std::puts(set.c_str());
  }
  return failures > 0;
}
