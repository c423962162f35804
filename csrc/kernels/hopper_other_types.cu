// Instantiates one group of the table's rows.
#include "kernels/hopper_rows.cuh"

void warpgemm::kernels::add_hopper_other_types(Rows& rows) { add_hopper_others(rows); }
