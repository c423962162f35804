// Instantiates one group of the table's rows.
#include "kernels/hopper_rows.cuh"

void warpgemm::kernels::add_hopper_forward_bf16(Rows& rows) { add_hopper_forward<BFloat16>(rows); }
