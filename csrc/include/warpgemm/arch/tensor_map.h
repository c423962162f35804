// Encodes, on the host, the tensor maps that TMA reads.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstdint>

#include "warpgemm/arch/driver.h"
#include "warpgemm/core/matrix.h"

namespace warpgemm::arch {

// The part of a matrix that one TMA instruction moves.
struct TmaBox {
  int rows, columns;
  bool is_swizzled = true;      // which needs rows of 64 or 128 bytes
  bool rounds_to_tf32 = false;  // for an fp32 operand of wgmma, which would otherwise truncate it
};

#ifdef __CUDACC_RTC__
cudaError_t encode_tensor_map(CUtensorMap& to, const Matrix& matrix, Extent extent, TmaBox box);
#else

// TMA copies bits, so unless it is to round, an element's size is all that it needs to know.
inline CUtensorMapDataType tensor_map_type(DataType type, bool rounds_to_tf32) {
  if (rounds_to_tf32) return CU_TENSOR_MAP_DATA_TYPE_TFLOAT32;
  switch (size_of(type)) {
    case 1: return CU_TENSOR_MAP_DATA_TYPE_UINT8;
    case 2: return CU_TENSOR_MAP_DATA_TYPE_UINT16;
    case 4: return CU_TENSOR_MAP_DATA_TYPE_UINT32;
    default: return CU_TENSOR_MAP_DATA_TYPE_UINT64;
  }
}

// Describes a matrix whose rows are contiguous and 16-byte aligned. A stride of zero broadcasts.
inline cudaError_t encode_tensor_map(CUtensorMap& to, const Matrix& matrix, Extent extent, TmaBox box) {
  const auto encode = WARPGEMM_DRIVER(cuTensorMapEncodeTiled, 12000);
  if (encode == nullptr) return cudaErrorCallRequiresNewerDriver;

  const int element_bytes = size_of(matrix.type);

  // The driver checks even the stride of a dimension of size one, which may be anything.
  const auto stride_bytes = [&](int size, std::int64_t stride) -> cuuint64_t {
    return size > 1 ? stride * element_bytes : kVectorBytes;
  };
  const cuuint64_t sizes[] = {static_cast<cuuint64_t>(extent.columns), static_cast<cuuint64_t>(extent.rows),
                              static_cast<cuuint64_t>(extent.batch)};
  const cuuint64_t strides[] = {stride_bytes(extent.rows, matrix.row_stride),
                                stride_bytes(extent.batch, matrix.batch_stride)};
  const cuuint32_t box_sizes[] = {static_cast<cuuint32_t>(box.columns), static_cast<cuuint32_t>(box.rows), 1};
  const cuuint32_t element_steps[] = {1, 1, 1};
  const auto swizzle = box.columns * element_bytes == 128 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B;
  const auto attempt = [&] {
    return encode(&to, tensor_map_type(matrix.type, box.rounds_to_tf32), 3, matrix.data, sizes, strides, box_sizes,
                  element_steps, CU_TENSOR_MAP_INTERLEAVE_NONE, box.is_swizzled ? swizzle : CU_TENSOR_MAP_SWIZZLE_NONE,
                  CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };

  CUresult result = attempt();
  if (result == CUDA_ERROR_INVALID_CONTEXT) {
    // A thread that has made no CUDA call yet has no current context. Setting its device binds one.
    int device = 0;
    if (const cudaError_t error = cudaGetDevice(&device)) return error;
    if (const cudaError_t error = cudaSetDevice(device)) return error;
    result = attempt();
  }
  return result == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue;
}

#endif

}  // namespace warpgemm::arch
