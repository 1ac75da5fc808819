// Compiled once for each instruction set, into the namespace that TREADLE_ISA names.
#include "kernels/attention.h"
#include "kernels/experts.h"
#include "kernels/limits.h"
#include "kernels/routing.h"
#include "kernels/sampling.h"

namespace treadle::TREADLE_ISA {

// constinit: no code of this file may run before the CPU has been checked.
extern constinit const Kernels kernels = {
    .matrix_bytes = matrix_bytes,
    .pack = pack,
    .embed = embed,
    .linear = linear,
    .linear_per_head = linear_per_head,
    .norm = norm,
    .rotation = rotation,
    .rope = rope,
    .attention = attention,
    .latent_attention = latent_attention,
    .patch_attention = patch_attention,
    .route = route,
    .experts = experts,
    .concat = concat,
    .join_rows = join_rows,
    .gelu = gelu,
    .select = select,
    .scale = scale,
    .add = add,
    .sample = sample,
    .distribution = distribution,
    .score = score,
    .measure_limits = measure_limits,
};

}  // namespace treadle::TREADLE_ISA
