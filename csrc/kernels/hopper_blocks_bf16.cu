// Instantiates one group of the table's rows.
#include "kernels/hopper_rows.cuh"

void warpgemm::kernels::add_hopper_blocks_bf16(Rows& rows) { add_hopper_blocks<BFloat16>(rows); }
