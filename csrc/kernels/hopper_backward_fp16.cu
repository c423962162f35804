// Instantiates one group of the table's rows.
#include "kernels/hopper_rows.cuh"

void warpgemm::kernels::add_hopper_backward_fp16(Rows& rows) { add_hopper_backward<Float16>(rows); }
