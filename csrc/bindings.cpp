#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "runtime/program.h"
#include "runtime/team.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace treadle;

namespace {

using WithoutGil = nb::call_guard<nb::gil_scoped_release>;
using FloatRows = nb::ndarray<const float, nb::ndim<2>, nb::device::cpu>;
using ByteRows = nb::ndarray<const uint8_t, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using DenseRows = nb::ndarray<const float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using ChunkFields = std::tuple<int, int, std::vector<int>>;
using DrawFields = std::tuple<float, int, double, float, double>;

Logits as_logits(const FloatRows& array) {
  require(array.shape(1) > 0 && array.shape(1) < 1 << 28, "rows of an impossible width");
  require(array.size() == 0 || array.shape(1) == 1 || array.stride(1) == 1,
          "rows must be contiguous");
  return {array.data(), int(array.shape(0)), int(array.shape(1)), size_t(array.stride(0))};
}

Draw as_draw(const DrawFields& fields) {
  return std::apply([](auto... field) { return Draw{field...}; }, fields);
}

auto as_tuple(const Work& work) {
  return std::tuple(work.bytes, work.float_operations, work.integer_operations);
}

Matrix describe(Format format, int experts, int outputs, int inputs, bool gated) {
  require(experts > 0 && outputs > 0 && inputs > 0, "an empty matrix");
  require(std::max(outputs, inputs) < 1 << 24 && experts < 1 << 12, "too large a matrix");
  return {format, experts, outputs, inputs, gated, nullptr};
}

void bind_storage(nb::module_& module) {
  nb::enum_<Format>(module, "Format")
      .value("float32", Format::kFloat32)
      .value("float16", Format::kFloat16)
      .value("bfloat16", Format::kBfloat16)
      .value("float8_e4m3fn", Format::kFloat8)
      .value("packed_bfloat16", Format::kPackedBfloat16)
      .value("int16", Format::kInt16)
      .value("int8", Format::kInt8)
      .value("int6", Format::kInt6)
      .value("int4", Format::kInt4);
  nb::class_<Matrix>(module, "Matrix")
      .def("start_at", [](Matrix& matrix, int first) { matrix.first = first; })
      .def("watch_inputs",
           [](Matrix& matrix) { matrix.input_peaks = std::make_shared<Floats>(matrix.experts); })
      .def("input_peaks", [](const Matrix& matrix) {
        return matrix.input_peaks ? *matrix.input_peaks : Floats{};
      });
  module.attr("PACK_ROWS") = kPackRows;

  nb::class_<Buffer>(module, "Buffer").def(nb::init<>());
  nb::class_<Tensor>(module, "Tensor")
      .def(nb::init<int, std::shared_ptr<Buffer>>())
      .def("columns", &Tensor::columns)
      .def("write",
           [](const Tensor& tensor, const FloatRows& array) {
             Logits rows = as_logits(array);
             require(rows.width == tensor.width(), "the array does not fit the tensor");
             tensor.resize(rows.rows);
             for (int row = 0; row < rows.rows; ++row)
               std::copy_n(rows[row], rows.width, tensor[row]);
           })
      .def("view", [](const Tensor& tensor) {
        nb::capsule owner(new Memory(tensor.memory()),
                          [](void* memory) noexcept { delete static_cast<Memory*>(memory); });
        return nb::ndarray<nb::numpy, float, nb::ndim<2>>(
            tensor[0], {size_t(tensor.rows()), size_t(tensor.width())}, owner,
            {tensor.stride(), 1});
      });

  nb::enum_<Cells>(module, "Cells")
      .value("float16", Cells::kFloat16)
      .value("int16", Cells::kInt16)
      .value("int8", Cells::kInt8);
  nb::class_<KvCache>(module, "KvCache")
      .def(nb::init<int, int, int, int, Cells, int, int>())
      .def(
          "view",
          [](const KvCache& cache) {
            return nb::ndarray<nb::numpy, uint8_t, nb::ndim<5>>(
                cache.data(), {cache.slabs(), size_t(cache.layers), size_t(cache.heads),
                               KvCache::kSlabPages, KvCache::kPageSlots * cache.slot_bytes()});
          },
          nb::rv_policy::reference_internal)
      .def_static("slot_bytes", nb::overload_cast<int, int, Cells>(&KvCache::slot_bytes));
  module.attr("PAGE_SLOTS") = KvCache::kPageSlots;
}

void bind_device(nb::module_& module) {
  module.def("instruction_sets", instruction_sets);
  nb::class_<Device>(module, "Device")
      .def(nb::init<const std::string&, int, const std::vector<std::vector<int>>&,
                    std::vector<int>>())
      .def("matrix_bytes",
           [](Device& device, Format format, int experts, int outputs, int inputs, bool gated) {
             return device.kernels.matrix_bytes(describe(format, experts, outputs, inputs, gated));
           })
      .def("matrix",
           [](Device& device, Format format, int experts, int outputs, int inputs, bool gated) {
             return device.allocate(describe(format, experts, outputs, inputs, gated));
           })
      .def(
          "measure_limits",
          [](Device& device, size_t bytes) {
            std::lock_guard lock(device.mutex);
            return as_tuple(device.kernels.measure_limits(device.pool, bytes));
          },
          WithoutGil())
      .def(
          "pack",
          [](Device& device, const Matrix& matrix, const ByteRows& rows, Format format, int expert,
             int first, bool up, const DenseRows& scales) {
            size_t item = format == Format::kFloat32 ? 4 : format == Format::kFloat8 ? 1 : 2;
            require(
                scales.size() == (item == 1) * rows.shape(0) * ceil_div(matrix.inputs, kScaleGroup),
                "the scales do not fit the rows");
            require(rows.shape(1) == matrix.inputs * item, "the rows do not fit the matrix");
            std::lock_guard lock(device.mutex);
            device.kernels.pack(device.pool, matrix,
                                {rows.data(), format, expert, first, int(rows.shape(0)), up,
                                 item == 1 ? scales.data() : nullptr});
          },
          WithoutGil())
      .def(
          "sample",
          [](Device& device, const FloatRows& logits, const std::vector<DrawFields>& fields) {
            std::vector<Draw> draws;
            for (const DrawFields& row : fields) draws.push_back(as_draw(row));
            std::lock_guard lock(device.mutex);
            return device.kernels.sample(device.pool, as_logits(logits), draws);
          },
          WithoutGil())
      .def("distribution",
           [](Device& device, const FloatRows& logits, const DrawFields& fields) {
             return device.kernels.distribution(as_logits(logits), as_draw(fields));
           })
      .def(
          "score",
          [](Device& device, const FloatRows& logits, const std::vector<int>& tokens, int best) {
            std::lock_guard lock(device.mutex);
            std::vector<std::tuple<float, int, decltype(Score::best)>> scores;
            for (Score& row : device.kernels.score(device.pool, as_logits(logits), tokens, best))
              scores.emplace_back(row.logprob, row.rank, std::move(row.best));
            return scores;
          },
          WithoutGil());
}

// A method of Program that records a call of `kernel`.
template <class... Arguments>
auto recorder(void (*Kernels::*kernel)(const Step&, Arguments...)) {
  return
      [kernel](Program& program, Arguments... arguments) { program.record(kernel, arguments...); };
}

void bind_program(nb::module_& module) {
  nb::class_<Routing>(module, "Routing").def(nb::init<bool, bool, float, float, int, int, int>());
  nb::class_<Team>(module, "Team")
      .def(nb::init<int, int, int>())
      .def_static("bytes", &Team::bytes)
      .def("disband", &Team::disband);
  nb::class_<Program>(module, "Program")
      .def(nb::init<std::shared_ptr<Device>, bool>())
      .def("take_costs",
           [](Program& program) {
             std::vector<std::tuple<double, double, double, double>> costs;
             for (auto [seconds, work] : program.take_costs())
               costs.push_back(std::tuple_cat(std::tuple(seconds), as_tuple(work)));
             return costs;
           })
      .def("sum_ranks",
           [](Program& program, Tensor out, Tensor in, std::shared_ptr<Team> team) {
             program.record_call([=](const Step& step) { team->sum(step, out, in); });
           })
      .def("gather_ranks",
           [](Program& program, Tensor out, Tensor in, std::vector<int> widths,
              std::shared_ptr<Team> team) {
             program.record_call([=](const Step& step) { team->gather(step, out, in, widths); });
           })
      .def("call_back",
           [](Program& program, std::function<void()> call) {
             program.record_call([=](const Step&) { call(); });
           })
      .def("embed", recorder(&Kernels::embed))
      .def("linear", recorder(&Kernels::linear))
      .def("linear_per_head", recorder(&Kernels::linear_per_head))
      .def("norm", recorder(&Kernels::norm))
      .def("rotation", recorder(&Kernels::rotation))
      .def("rope", recorder(&Kernels::rope))
      .def("attention", recorder(&Kernels::attention))
      .def("latent_attention", recorder(&Kernels::latent_attention))
      .def("patch_attention", recorder(&Kernels::patch_attention))
      .def("route", recorder(&Kernels::route))
      .def("experts", recorder(&Kernels::experts))
      .def("concat", recorder(&Kernels::concat))
      .def("join_rows", recorder(&Kernels::join_rows))
      .def("gelu", recorder(&Kernels::gelu))
      .def("select", recorder(&Kernels::select))
      .def("scale", recorder(&Kernels::scale))
      .def("add", recorder(&Kernels::add))
      .def(
          "run",
          [](Program& program, std::vector<int> tokens, std::vector<int> rope_positions,
             std::vector<ChunkFields> chunks, std::vector<int> selected, std::vector<int> replaced,
             const DenseRows& embeddings, const KvCache* cache) {
            Batch batch{std::move(tokens), std::move(rope_positions), {}, std::move(selected)};
            batch.embeddings = {std::move(replaced), {embeddings.data(), embeddings.size()}};
            for (auto& [start, count, blocks] : chunks)
              batch.chunks.push_back({start, count, std::move(blocks)});
            program.run(batch, cache);
          },
          "tokens"_a, "rope_positions"_a, "chunks"_a, "selected"_a, "replaced"_a, "embeddings"_a,
          "cache"_a.none(), WithoutGil());
}

}  // namespace

NB_MODULE(_kernels, module) {
  nb::set_leak_warnings(false);  // an engine thread may still hold its model when Python exits
  bind_storage(module);
  bind_device(module);
  bind_program(module);
}
