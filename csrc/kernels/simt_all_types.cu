// Instantiates one group of the table's rows.
#include "kernels/multistage_rows.cuh"
#include "kernels/rows.h"

void warpgemm::kernels::add_simt_all_types(Rows& rows) { add_simt(rows); }
