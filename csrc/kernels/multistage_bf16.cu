// Instantiates one group of the table's rows.
#include "kernels/multistage_rows.cuh"

void warpgemm::kernels::add_multistage_bf16(Rows& rows) { add_multistage<BFloat16>(rows); }
