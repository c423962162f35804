// Instantiates one group of the table's rows.
#include "kernels/multistage_rows.cuh"
#include "kernels/rows.h"

void warpgemm::kernels::add_wmma_all_types(Rows& rows) { add_wmma(rows); }
